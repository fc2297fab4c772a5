"""Fifty trials teach fifty things, and none goes to a side question. All simulated."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.machines import EVERYTHING
from tests.simulation import STEPS_JOB, Machine, SimulatedSteps, simulate, space_of
from tests.study.test_screening import ZEN, Screens
from tuner._core.failures import Cause, Failed
from tuner._measure.interface import Measurement, Purpose, Request, Sample
from tuner._space.narrow import narrow
from tuner._space.plan import LaunchPlan
from tuner._space.setting import Context
from tuner._space.spec import built_in_space
from tuner._study.estimates import pair_seconds
from tuner._study.sampling.lessons import idle_settings, lesson_of
from tuner._worker.facts import FastPath, ModelSurvey

pytestmark = pytest.mark.quick
TRAINING = replace(STEPS_JOB, target="train")
WAITING = ("omp_", "gomp_", "kmp_")


class Training(Screens):
    """Only the dtype, the allocator, the memory format and the backend matter."""

    def __init__(self, seed=0, ipex=1.0, preparing=6.0, noise=0.02):
        super().__init__(self.cost, ModelSurvey(True, False, True))
        self.machine.random.seed(seed)
        self.ipex, self.preparing, self.machine.noise = ipex, preparing, noise

    def cost(self, settings):
        is_laid_out = settings["channels_last"] or settings["backend"] != "eager"
        gain = (1.2 if is_laid_out else 1) * (self.ipex if settings["backend"] == "ipex" else 1)
        gain *= (1.4 if settings["dtype"] == "bf16" else 1) * (1.3 if settings["allocator"] == "tcmalloc" else 1)
        return (1.5 if settings.get("threads_per_instance") == 1 else 1) / gain

    def _screened(self, request):
        fast = FastPath("", "", True, True, False, None, 1, None, self.preparing, self.preparing, 0, None)
        costs = [self.cost(plan.settings) for plan in (request.plan, request.reference)]
        return Measurement(Sample(costs[0], fast_path=fast), Sample(costs[1]))


def trained(measurer, seed=0, job=TRAINING, **options):
    context = Context(ZEN, EVERYTHING, training=True, shapes_vary=False, hooked=True, batch_size=4)
    space = narrow(built_in_space("train"), context, {})
    result, store = simulate(space, measurer, 50, seed, job=job, **options)
    measurer.compared = [pair for pair in store.pairs() if pair.purpose is Purpose.CHOICE]
    return space, result, [trial.settings for trial in store.trials()]


def waits_otherwise(pair):
    return any(
        pair.settings.get(name) != pair.reference.get(name) for name in pair.settings if name.startswith(WAITING)
    )


@pytest.mark.parametrize("seed", range(3))
def test_every_well_known_value_is_tried_and_idle_settings_get_few_trials_of_their_own(seed):
    space, _, tried = trained(Training(seed), seed)
    offered = {name: set(space.axes[name].values) for name in ("instances_per_socket", "openmp", "dtype", "allocator")}
    offered |= {"backend": {"eager", "ipex"}, "isa": {None, "AVX2", "AVX512_CORE", "AVX512_CORE_VNNI"}}
    assert {name: {each.get(name) for each in tried} for name in offered} == offered
    lessons = {frozenset(item for item in each.items() if not item[0].startswith(WAITING)) for each in tried}
    # Each of the six settings for binding and waiting has two chances.
    assert len(tried) == 50 and len(lessons) >= 50 - 6 * 2


@pytest.mark.parametrize(("gain", "backend"), [(1.02, "eager"), (1.1, "ipex")])
@pytest.mark.parametrize("seed", range(2))
def test_a_backend_must_earn_its_dependency(seed, gain, backend):
    _, result, _ = trained(Training(seed, ipex=gain, noise=0.005), seed)
    assert result.plan.backend.name == backend and result.speedup.estimate > 2


@pytest.mark.parametrize(
    ("preparing", "options", "compiles"),
    [
        (1, {}, True),
        (3, {}, False),
        (6, {"timeout": 3600}, True),
        (6, {"timeout": 3600, "job": replace(TRAINING, job_length=60)}, False),
    ],
)
def test_compiling_is_screened_only_where_the_study_and_the_job_can_repay_it(preparing, options, compiles):
    measurer = Training(preparing=preparing)
    _, result, tried = trained(measurer, **options)
    assert ("compile" in [each["backend"] for each in (*measurer.screened, *tried)]) == compiles
    assert ("backend compile" in result.untried) != compiles


@pytest.mark.parametrize("stretch", [0.75, 1.3])
def test_a_noisy_stretch_of_the_shared_baseline_neither_prunes_nor_crowns_a_group(stretch):
    measurer, baseline = SimulatedSteps(Machine(lambda s: 0.8 if s else 1, noise=0.002)), LaunchPlan()
    group = [Request(LaunchPlan(env={"A": str(n)}, settings={"A": 1}), baseline, cutoff=0.85) for n in range(4)]
    measurer.measure(Request(baseline, baseline))
    for _ in range(3):
        measurer.measure_group(group)
    measurer.loop._together._kept[1].own *= stretch
    measured = measurer.measure_group(group)
    assert [math.exp(each.log_ratio) for each in measured] == pytest.approx([0.8] * 4, rel=0.02)
    assert not any(each.pruned for each in measured)


def test_a_machine_that_changes_its_speed_has_nothing_measured_twice():
    simulated = Machine(lambda settings: 1, noise=0.002, drift=0.3)
    space = space_of({"A": range(9), "B": range(9)}, {"A": 0, "B": 0})
    simulate(space, SimulatedSteps(simulated), 41, job=STEPS_JOB)
    assert simulated.launches < 41 + 10


def rivals_of_a_leader(measurer):
    baseline = LaunchPlan()
    measurer.measure(Request(baseline, baseline))
    plans = [LaunchPlan(env={"A": str(gain)}, settings={"A": gain}) for gain in (2, 2.1, 1.9, 1.2)]
    for plan in plans:
        yield measurer.measure(Request(plan, baseline, cutoff=0.6))


def test_trials_are_timed_beside_a_far_leader_and_reported_beside_the_baseline():
    measurer = SimulatedSteps(Machine(lambda settings: 1 / settings.get("A", 1), noise=0.002, drift=0.1))
    measured = list(rivals_of_a_leader(measurer))
    assert [math.exp(-each.log_ratio) for each in measured] == pytest.approx([2, 2.1, 1.9, 1.2], rel=0.03)
    assert [each.pruned for each in measured] == [False, False, False, True]
    assert measurer.loop._together._kept[0].settings == {"A": 2}


def test_a_leader_that_fails_as_a_reference_costs_no_trial():
    def cost(settings):
        if settings.get("A") == 2 and has_led:
            raise Failed(Cause.CRASH, "it aborted")
        return 1 / settings.get("A", 1)

    has_led, gains = False, []
    for measurement in rivals_of_a_leader(SimulatedSteps(Machine(cost, noise=0.002))):
        has_led, gains = True, [*gains, math.exp(-measurement.log_ratio)]
    assert gains == pytest.approx([2, 2.1, 1.9, 1.2], rel=0.03)


def test_the_choice_spends_few_comparisons_on_idle_settings():
    measurers = [Training(seed, noise=0.03) for seed in range(3)]
    for seed, measurer in enumerate(measurers):
        trained(measurer, seed)
    assert sum(waits_otherwise(pair) for each in measurers for pair in each.compared) <= 3


def test_a_thread_count_that_spells_out_the_default_does_not_make_the_others_idle():
    space = trained(Training())[0]
    default, two, one = (space.vary(space.start, "threads_per_instance", count) for count in (None, 2, 1))
    lessons = [lesson_of(space, each, {"threads_per_instance"}) for each in (default, two, one)]
    assert lessons[0] == lessons[1] != lessons[2]


@pytest.mark.parametrize(("with_jemalloc", "is_idle"), [(-0.2, True), (-0.9, False)])
def test_a_gain_revives_an_idle_setting_only_among_the_leaders(with_jemalloc, is_idle):
    space = trained(Training())[0]
    runs = [("tcmalloc", None, -0.7), ("tcmalloc", "cores", -0.7), ("tcmalloc", "threads", -0.7)]
    runs += [("jemalloc", None, 0.3), ("jemalloc", "cores", with_jemalloc)]
    trials = [
        SimpleNamespace(number=number, settings=space.resolve({"allocator": name, "omp_places": places}), score=score)
        for number, (name, places, score) in enumerate(runs)
    ]
    assert ("omp_places" in idle_settings(space, trials)) == is_idle


@pytest.mark.parametrize("seed", range(2))
def test_a_backend_that_compiles_and_trails_gets_no_more_trials(seed):
    class Trailing(Training):
        def cost(self, settings):
            return super().cost(settings) * (1.05 if settings["backend"] == "compile" else 1)

    _, _, tried = trained(Trailing(seed, preparing=1, noise=0.005), seed)
    assert sum(each["backend"] == "compile" for each in tried) <= 1


def test_the_time_kept_for_a_workloads_confirmation_does_not_shrink_with_its_trials():
    # As measured for MobileNetV3, whose pairs then took 11 s.
    baseline = SimpleNamespace(sample=Sample(1), seconds=5.2, phases={"build": 0.0})
    assert 11 < pair_seconds(baseline, 5, launch=4.5) < 15
