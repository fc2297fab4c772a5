"""What a simulated study of text generation exports."""

from dataclasses import replace

import pytest

from tests.machines import EVERYTHING, machine
from tests.simulation import JOB, Machine, SimulatedMeasurer, simulate
from tuner._report.generating import about_the_text
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.spec import built_in_space, with_overrides

pytestmark = pytest.mark.quick


class Writing(SimulatedMeasurer):
    """bf16 is twice as fast, and `packed` a third faster."""

    def __init__(self, keeps_text):
        super().__init__(
            Machine(lambda s: (0.5 if s["dtype"] == "bf16" else 1) * (0.75 if s["backend"] == "packed" else 1))
        )
        self._keeps_text = keeps_text

    def sample(self, runner, cost):
        same_text = self._keeps_text or runner.plan.settings["dtype"] == "fp32"
        return replace(super().sample(runner, cost), same_text=same_text)


def study(*assignments, keeps_text=False, tolerance=None):
    context = Context(machine([[4]]), EVERYTHING, ("python", "x.py"), hooked=True, generates=True)
    space = narrow(with_overrides(built_in_space("script"), assignments), context, {})
    return simulate(space, Writing(keeps_text), 30, job=replace(JOB, tolerance=tolerance))[0]


@pytest.mark.parametrize("keeps_text", [False, True], ids=["other text", "the same for these prompts"])
def test_a_lower_precision_is_shown_beside_the_export(keeps_text):
    result = study(keeps_text=keeps_text)
    assert (result.plan.settings["dtype"], result.plan.settings["backend"]) == ("fp32", "packed")
    assert result.other_text.settings["dtype"] == "bf16" and result.other_text.speedup.estimate > 1.8
    assert f"Not exported, since it {'may change' if keeps_text else 'changes'} the greedy text" in " ".join(
        about_the_text(result)
    )


@pytest.mark.parametrize(("assignments", "tolerance"), [(["dtype=fp32,bf16"], None), ([], 0.05)])
def test_it_is_exported_if_the_user_names_it_or_gives_a_tolerance(assignments, tolerance):
    result = study(*assignments, tolerance=tolerance)
    assert result.plan.settings["dtype"] == "bf16" and result.other_text is None
