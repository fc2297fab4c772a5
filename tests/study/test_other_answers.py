"""Which of a simulated study's two env files a lower precision or other text goes into."""

from dataclasses import replace

import pytest

from tests.machines import AVX2, EVERYTHING, machine
from tests.simulation import Machine, SimulatedMeasurer, simulate
from tuner._report.wording import findings
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.spec import built_in_space, with_overrides

pytestmark = pytest.mark.quick
ZEN = machine([[4]], flags=f"{AVX2} avx512f avx512bw avx512vl avx512dq avx512_vnni avx512_bf16")


class Writing(SimulatedMeasurer):
    """`packed` is a third faster."""

    def __init__(self, bf16_time, same_text):
        times = {"bf16": bf16_time, "packed": 0.75}
        super().__init__(Machine(lambda each: times.get(each["dtype"], 1) * times.get(each["backend"], 1), noise=0.01))
        self._same_text = same_text

    def measure(self, request):
        found = super().measure(request)
        return replace(found, sample=replace(found.sample, same_text=self._same_text(request), error=0.02))


def study(*assignments, bf16_time=0.5, same_text=lambda request: None, keeps_answers=True):
    context = Context(ZEN, EVERYTHING, ("python", "x.py"), hooked=True, keeps_answers=keeps_answers)
    space = narrow(with_overrides(built_in_space("script"), assignments), context, {})
    return simulate(space, Writing(bf16_time, same_text), 20)[0]


def test_a_lower_precision_is_offered_beside_the_export_with_its_gain_and_its_error():
    result = study()
    assert (result.plan.settings["dtype"], result.plan.settings["backend"]) == ("fp32", "packed")
    other = result.other_answers
    assert other.plan.env["TUNE_DTYPE"] == "bf16" and other.measured.speedup.estimate > 1.8 and other.measured.pairs > 1
    assert "moved 2.00%" in str(findings(result)) and "other-answers.env" in str(findings(result))


def test_it_is_not_offered_unless_it_is_clearly_faster():
    result = study(bf16_time=0.98)
    assert result.plan.settings["dtype"] == "fp32" and result.other_answers is None


@pytest.mark.parametrize(("assignments", "keeps_answers"), [(["dtype=fp32,bf16"], True), ([], False)])
def test_it_is_exported_if_the_user_names_it_or_allows_it(assignments, keeps_answers):
    result = study(*assignments, keeps_answers=keeps_answers)
    assert result.plan.settings["dtype"] == "bf16" and result.other_answers is None


@pytest.mark.parametrize("seen_in", ["a trial", "the confirmation"])
def test_settings_in_full_precision_that_write_other_text_are_only_offered(seen_in):
    def same_text(request):
        return not (request.plan.backend.name == "packed" and (request.whole or seen_in == "a trial"))

    result = study("dtype=fp32", same_text=same_text)
    assert result.plan.backend.name != "packed" and result.other_answers.plan.backend.name == "packed"
