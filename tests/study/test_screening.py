"""What a study makes of screening. All simulated."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers import write
from tests.machines import AVX2, EVERYTHING, machine
from tests.simulation import STEPS_JOB, Machine, SimulatedSteps, simulate
from tuner._core.failures import Cause, Failure
from tuner._measure.interface import Diagnosis, Measurement, Purpose, Sample, Watch
from tuner._report.wording import findings
from tuner._runtime.backends import BACKENDS
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.spec import built_in_space, read_space, with_overrides
from tuner._study.screening import name_of
from tuner._worker.facts import FastPath, ModelSurvey

pytestmark = pytest.mark.quick
SKYLAKE = machine([[2]], flags=f"{AVX2} avx512f avx512bw avx512vl avx512dq")
ZEN = machine([[2]], flags=f"{AVX2} avx512f avx512bw avx512vl avx512dq avx512_vnni avx512_bf16")
SURVEY = ModelSurvey(False, False, False, is_frozen=True)
GAINS = {"packed": 1.1, "openvino": 1.8, "onnxruntime": 0.7, "compile": 2.0}


def cost(settings):
    return (4 if settings.get("dtype") == "bf16" else 1) / GAINS.get(settings.get("backend"), 1)


class SlowToStart(Machine):
    def run(self, settings):
        self.now += 10
        return super().run(settings)


class Screens(SimulatedSteps):
    screened_at_once = 2

    def __init__(self, true_cost=cost, survey=SURVEY):
        super().__init__(SlowToStart(true_cost, noise=0.01))
        self.survey, self.screened = survey, []

    def measure(self, request):
        if request.purpose is not Purpose.WATCH:
            return super().measure(request)
        self.machine.now += 30
        shares = {"model": 0.8, "data": 0, "other": 0.2}
        return Measurement(
            watch=Watch(self.survey, Diagnosis(5, shares, self.survey.dtype, None, [], 25, None, {}, {}))
        )

    def screen(self, requests):
        self.machine.now += 10
        self.screened += [request.plan.settings for request in requests]
        return list(map(self._screened, requests))

    def _screened(self, request):
        if request.plan.backend.name == "ipex":
            return Measurement(failure=Failure(Cause.ACCURACY, "its outputs moved"))
        return Measurement(*(Sample(self.machine.cost(plan.settings)) for plan in (request.plan, request.reference)))


def study(measurer, *assignments, trials=None, hardware=SKYLAKE, spec=None, job=STEPS_JOB, **options):
    software = replace(
        EVERYTHING, versions=dict.fromkeys(("openvino", "nncf", "onnx", "onnxruntime", "onnxscript"), "1")
    )
    spec = with_overrides(spec or built_in_space("script"), assignments)
    space = narrow(spec, Context(hardware, software, ("python", "x.py"), hooked=True), {})
    return simulate(space, measurer, trials, job=job, **options)


def test_a_default_study_confirms_the_best_screened_backend_in_five_minutes_and_says_what_it_left():
    measurer = Screens()
    result, store = study(measurer)
    assert (result.verdict, result.plan.settings["backend"]) == ("faster", "openvino") and measurer.machine.now < 330
    assert store.trials()[1].settings["backend"] == "openvino" and not result.warnings
    assert not [each for each in store.trials() if each.settings["backend"] in ("ipex", "onnxruntime", "compile")]
    assert [each["dtype"] for each in measurer.screened].count("bf16") == 1
    assert {row.backend: row.screened for row in result.backends}["openvino"] == pytest.approx(1.8)
    assert "Left untried: backend compile" in findings(result)[-1] and "5.0x" in result.untried


def test_a_model_that_leaves_nothing_to_screen_gets_a_short_study_too():
    measurer = Screens(lambda s: 0.9 if s["allocator"] == "tcmalloc" else 1, replace(SURVEY, is_frozen=False))
    software = replace(EVERYTHING, ipex_problem="it is not installed")
    context = Context(machine([[2]], flags=AVX2), software, ("python", "x.py"), hooked=True)
    space = narrow(built_in_space("script"), context, {})
    result, store = simulate(space, measurer, None, job=STEPS_JOB)
    assert not measurer.screened and result.verdict == "faster" and measurer.machine.now < 330
    assert "compile" not in [each.settings["backend"] for each in store.trials()] and "compile" in result.untried
    named = narrow(with_overrides(built_in_space("script"), ["backend=eager,compile"]), context, {})
    _, store = simulate(named, measurer, None, job=STEPS_JOB)
    assert "compile" in [each.settings["backend"] for each in store.trials()]


def test_the_same_command_measures_nothing_and_a_longer_timeout_goes_on_to_compiling():
    measurer = Screens()
    _, store = study(measurer)
    spent = measurer.machine.now
    study(measurer, store=store)
    assert measurer.machine.now == spent
    assert study(measurer, store=store, timeout=spent + 1800)[0].plan.settings["backend"] == "compile"


@pytest.mark.parametrize("late", [("openvino",), tuple(BACKENDS)])
def test_a_backend_that_screening_had_no_time_for_is_left_for_a_longer_study(late):
    class Late(Screens):
        def _screened(self, request):
            is_late = request.plan.backend.name in late
            return Measurement(failure=Failure(Cause.TIMEOUT, "too late")) if is_late else super()._screened(request)

    measurer = Late()
    result, store = study(measurer)
    assert result.conclusive and measurer.machine.now < 330 and "backend openvino" in result.untried
    assert "openvino" not in [trial.settings["backend"] for trial in store.trials()]
    study(measurer, store=store, timeout=measurer.machine.now + 1800)
    assert "openvino" in [trial.settings["backend"] for trial in store.trials()]


@pytest.mark.parametrize(("job_length", "skips"), [(30, False), (None, True)])
def test_only_a_job_length_too_short_to_repay_a_graph_is_advised_the_backend_that_needs_none(job_length, skips):
    class Prepares(Screens):
        def measure(self, request):
            found = super().measure(request)
            if not found.watch:
                return found
            diagnosis = replace(found.watch.diagnosis, job_seconds=30)
            return replace(found, watch=replace(found.watch, diagnosis=diagnosis))

        def _screened(self, request):
            settings = request.plan.settings
            seconds = 20 * bool(settings.get("skip_padding"))
            seen = FastPath("", "fp32", False, False, False, None, 1, None, 0, seconds, 0, None, skip_padding=True)
            return Measurement(Sample(0.4 if seconds else 0.7, fast_path=seen), Sample(1))

    _, store = study(
        Prepares(survey=replace(SURVEY, can_skip_padding=True)), job=replace(STEPS_JOB, job_length=job_length)
    )
    first = store.trials()[1].settings
    assert (first["backend"], first["skip_padding"]) == ("packed", skips)


def with_channels_last(gain, seed):
    """A default study in which tcmalloc gains 12%, and channels_last gains this much."""

    def true_cost(settings):
        others = 1 if settings.get("backend") == "eager" and settings.get("dtype") == "fp32" else 2
        by_allocator = 1.12 if settings.get("allocator") == "tcmalloc" else 1
        return others / by_allocator / (gain if settings.get("channels_last") else 1)

    measurer = Screens(survey=replace(SURVEY, has_convolutions=True))
    measurer.machine = SlowToStart(true_cost, seed, noise=0.01)
    return study(measurer, seed=seed)[0]


@pytest.mark.parametrize(("gain", "stays"), [(1.045, True), (1.001, False)])
def test_a_small_gain_that_screening_and_a_trial_both_show_is_exported(gain, stays):
    kept = [with_channels_last(gain, seed).plan.settings["channels_last"] for seed in range(10)]
    assert kept.count(stays) >= 8


@pytest.mark.parametrize(("launch_seconds", "is_confirmed"), [(0, True), (40, False)])
def test_a_gain_that_the_search_has_hardly_seen_gets_pairs_only_if_there_is_room(launch_seconds, is_confirmed):
    class Slow(Machine):
        def run(self, settings):
            self.now += launch_seconds
            return super().run(settings)

    measurer = Screens()
    measurer.machine = Slow(lambda settings: 1 if settings["allocator"] == "system" else 1 / 1.026, noise=0.002)
    result, store = study(measurer)
    assert result.verdict == "no_gain"
    assert any(pair.purpose is Purpose.CLAIM for pair in store.pairs()) == is_confirmed


def test_a_screened_figure_is_never_the_claim():
    class Flattering(Screens):
        def _screened(self, request):
            return Measurement(Sample(0.5), Sample(1))

    assert study(Flattering(lambda settings: 1))[0].verdict == "no_gain"


def test_a_backend_that_the_user_names_gets_its_trial_whatever_screening_says():
    _, store = study(Screens(), "backend=eager,packed,onnxruntime", timeout=math.inf)
    assert "onnxruntime" in [trial.settings["backend"] for trial in store.trials()]


def test_a_model_that_is_loaded_in_bf16_is_called_so_and_fp32_is_searched():
    result, _ = study(Screens(survey=replace(SURVEY, dtype="bf16")))
    assert (result.baseline.settings["dtype"], result.baseline.env) == ("bf16", {})
    assert result.plan.env["TUNE_DTYPE"] == "fp32" and result.plan.backend.name in ("eager", "packed")


@pytest.mark.parametrize("loaded_in", ["fp32", "bf16"])
@pytest.mark.parametrize("dtypes", ["", "dtype = 'bf16'", "dtype = ['bf16', 'fp32']"])
@pytest.mark.parametrize("backends", ["", "backend = 'packed'", "backend = ['eager', 'packed', 'compile']"])
def test_a_space_file_may_leave_out_or_fix_the_backend_and_the_dtype(backends, dtypes, loaded_in):
    text = f"[settings]\nallocator = ['system', 'tcmalloc']\n{backends}\n{dtypes}"
    measurer = Screens(lambda settings: 1 / GAINS.get(settings.get("backend"), 1), replace(SURVEY, dtype=loaded_in))
    _, store = study(measurer, trials=4, hardware=ZEN, spec=read_space(Path(write("space.toml", text))))
    names = list(map(name_of, measurer.screened))
    assert len(set(names)) == len(names)
    assert backends or not any(
        "backend" in each for each in (*measurer.screened, *(t.settings for t in store.trials()))
    )


def test_a_single_trial_goes_to_the_best_screened_settings():
    assert study(Screens(), trials=2)[1].trials()[1].settings["backend"] == "compile"


def test_native_decoding_is_screened_for_a_model_that_generates_in_bf16():
    measurer = Screens(survey=replace(SURVEY, dtype="bf16", generates=True))
    result, _ = study(measurer, "dtype=bf16,fp32")
    assert (result.plan.backend.name, result.plan.env["TUNE_DTYPE"]) == ("openvino", "fp32")


def test_the_baselines_row_has_no_figure_from_screening_with_switches():
    result, _ = study(Screens(survey=replace(SURVEY, has_convolutions=True)))
    assert [row.screened for row in result.backends if row.basis == "baseline"] == [None]


def test_only_the_dtypes_that_were_named_are_screened():
    measurer = Screens(survey=replace(SURVEY, dtype="bf16", generates=True))
    study(measurer, "dtype=bf16,int8")
    assert {each["dtype"] for each in measurer.screened} == {"int8"}


def with_quick_bf16(settings):
    """Compiling is a little behind OpenVINO here."""
    gains = GAINS | {"compile": 1.7}
    return (0.5 if settings["dtype"] == "bf16" else 1) / gains.get(settings["backend"], 1)


def test_a_default_study_screens_the_best_backend_in_the_best_dtype():
    measurer = Screens(with_quick_bf16)
    result, _ = study(measurer, hardware=ZEN)
    assert ("openvino", "bf16") in [(each["backend"], each["dtype"]) for each in measurer.screened]
    assert (result.plan.settings["backend"], result.plan.settings["dtype"]) == ("openvino", "bf16")


def test_only_the_leading_dtype_is_compiled():
    measurer = Screens(with_quick_bf16)
    study(measurer, trials=10, hardware=ZEN)
    assert [each["dtype"] for each in measurer.screened if each["backend"] == "compile"] == ["bf16"]


@pytest.mark.parametrize("timeout", [math.inf, 100], ids=["by default", "with next to no time"])
def test_the_best_screened_settings_get_the_first_trial_with_an_allocator_and_the_far_slower_ones_none(timeout):
    _, store = study(Screens(), timeout=timeout)
    first = store.trials()[1].settings
    assert first["backend"] == "openvino" and first["allocator"] != "system"
    assert not [each for each in store.trials() if cost(each.settings) > 1.2]


def test_the_search_goes_on_while_the_leader_has_untried_neighbours():
    _, store = study(Screens(lambda settings: 0.5 if settings["dtype"] == "bf16" else 1), trials=30, hardware=ZEN)
    assert len(store.trials()) == 30
