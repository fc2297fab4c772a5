"""The search against simulated costs and a simulated clock."""

import csv
import math

import pytest

from tests.helpers import outside_data
from tests.machines import EVERYTHING, amx_xeon
from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of
from tuner._core.failures import Cause, Failed
from tuner._measure.interface import Measurement, Sample
from tuner._measure.job import Job
from tuner._results.result import Limits
from tuner._space.narrow import narrow
from tuner._space.plan import LaunchPlan
from tuner._space.setting import Context
from tuner._space.space import key_of
from tuner._space.spec import built_in_space
from tuner._study.plateau import plateau
from tuner._study.verdict import ONE_LOOK, Claim, log_error, summary_of

pytestmark = pytest.mark.quick

KNOBS = {"A": ["x", "y", "z"], "B": [1, 2, 4, 8], "C": ["p", "q"]}


def one_knob_pays(settings):
    return 1 / 1.3 if settings["A"] == "y" else 1


def study(cost, trials=16, seed=0, knobs=KNOBS, noise=0.03, **options):
    return simulate(space_of(knobs), SimulatedMeasurer(Machine(cost, seed, noise, drift=0.1)), trials, seed, **options)


def test_noise_and_drift_alone_are_seldom_a_gain():
    results = [study(lambda settings: 1, seed=seed)[0] for seed in range(20)]
    assert sum(result.verdict == "faster" for result in results) <= 1
    assert all(result.plan == result.baseline for result in results if result.verdict == "no_gain")


def test_a_real_gain_is_found_and_only_what_pays_is_kept():
    result, _ = study(one_knob_pays, noise=0.01)
    assert result.plan.env == {"A": "y"}
    assert 1.25 < result.speedup.estimate < 1.35
    assert [(effect.name, effect.gain) for effect in result.effects] == [("A", result.speedup.estimate)]


def test_one_freak_trial_does_not_take_the_race():
    freaks = []

    def cost(settings):
        if settings["A"] == "x" and not freaks:
            freaks.append(settings)
            return 0.05
        return one_knob_pays(settings)

    assert study(cost, noise=0.01)[0].plan.env == {"A": "y"} and freaks


def test_76_against_78_is_no_confirmed_gain():
    result, _ = study(lambda settings: 1 / 78 if settings["A"] == "y" else 1 / 76, noise=0.001)
    assert result.verdict == "no_gain"
    assert result.candidate["A"] == "y"


def test_the_interval_of_a_fixed_number_of_pairs_is_students():
    pairs = [Measurement(Sample(math.exp(each)), Sample(1)) for each in (-0.1, -0.2, -0.3)]
    interval = summary_of(Claim(LaunchPlan(), None, pairs)).speedup
    assert log_error(interval, 2, ONE_LOOK) == pytest.approx(0.1 / math.sqrt(3))
    assert math.log(interval.high / interval.estimate) == pytest.approx(4.303 * 0.1 / math.sqrt(3), rel=1e-3)


def test_no_plan_is_launched_twice_in_the_built_in_space():
    space = narrow(built_in_space("infer"), Context(amx_xeon(), EVERYTHING), {})
    _, store = simulate(space, SimulatedMeasurer(Machine(lambda settings: 1)), 30)
    plans = [space.plan(trial.settings) for trial in store.trials()]
    assert len(plans) == 30 and all(plans.count(plan) == 1 for plan in plans)
    assert space.try_resolve({"isa": "AVX512_CORE_AMX"}) == space.try_resolve({}) != space.try_resolve({"isa": "AVX2"})


def test_a_layout_that_does_not_pay_leaves_nothing_behind():
    space = narrow(built_in_space("infer"), Context(amx_xeon(), EVERYTHING), {})
    machine = Machine(lambda settings: 0.5 if settings["dtype"] == "bf16" else 1, noise=0.002)
    result, _ = simulate(space, SimulatedMeasurer(machine), 12)
    assert [effect.name for effect in result.effects if effect.gain] == ["dtype"]
    assert set(result.plan.env) <= {"TUNE_DTYPE", "OMP_NUM_THREADS"} and not result.plan.layout.pinned


def test_the_first_trials_after_the_recipe_are_the_usual_advice_with_and_without_bf16():
    space = narrow(built_in_space("train"), Context(amx_xeon(), EVERYTHING, training=True), {})
    _, store = simulate(space, SimulatedMeasurer(Machine(lambda settings: 1)), 4)
    switches = ("channels_last", "fused_optimizer", "flush_denormal", "skip_padding")
    usual = dict.fromkeys(switches, True) | {"allocator": "tcmalloc"}
    assert [space.changes(trial.settings) for trial in store.trials()[2:]] == [usual | {"dtype": "bf16"}, usual]


def test_a_small_space_ends_when_all_is_tried():
    _, store = study(one_knob_pays, trials=50, knobs={"A": ["x", "y"]})
    assert sorted(str(trial.settings["A"]) for trial in store.trials()) == ["None", "x", "y"]


def test_the_search_stays_away_from_a_region_that_crashes():
    def cost(settings):
        if settings["A"] == "x":
            raise Failed(Cause.CRASH, "it crashed")
        return 1 + abs((settings["B"] or 0) - 12) / 20

    result, store = study(cost, trials=40, knobs={"A": ["x", "y"], "B": range(20), "C": range(5)})
    assert result.plan.settings["A"] != "x"
    assert sum(trial.state == "failed" for trial in store.trials()[11:]) <= 4


def test_settings_over_the_memory_limit_cannot_win():
    costs = {"y": 0.5, "z": 0.7}
    measurer = SimulatedMeasurer(Machine(lambda s: costs.get(s["A"], 1)), lambda s: 900 if s["A"] == "y" else 100)
    result, _ = simulate(space_of(KNOBS), measurer, 16, limits=Limits(memory=500))
    assert result.plan.settings["A"] == "z"


def test_a_plateau_goes_to_its_fewest_cores():
    def cost(settings):
        threads = settings["OMP_NUM_THREADS"] or 56
        return 13 * max(1, 11 / threads) * (1.3 if threads > 27 else 1)

    result, _ = study(cost, trials=20, knobs={"OMP_NUM_THREADS": range(1, 57)}, noise=0.003)
    assert result.plan.settings["OMP_NUM_THREADS"] == 11


def test_the_recorded_core_sweep_is_a_plateau():
    with outside_data("resnet50-core-sweep.csv").open() as file:
        first, last = plateau([float(row["latency"]) for row in csv.DictReader(file)])
    assert 10 <= first + 1 <= 12 and last + 1 >= 20


def test_a_sharp_optimum_is_no_plateau():
    assert plateau([8, 4, 2, 3, 5]) == (2, 2)


def test_a_timeout_holds_and_still_confirms():
    measurer = SimulatedMeasurer(Machine(one_knob_pays, noise=0.01))
    result, store = simulate(space_of(KNOBS | {"D": range(50)}), measurer, 500, timeout=120)
    assert measurer.machine.now <= 120
    assert result.verdict == "faster" and len(store.trials()) < 500


def test_repeating_a_finished_study_measures_nothing_and_more_trials_resume_it():
    space, measurer = space_of(KNOBS), SimulatedMeasurer(Machine(one_knob_pays))
    first, store = simulate(space, measurer, 8)
    spent = measurer.machine.now
    assert simulate(space, measurer, 8, store=store)[0].speedup == first.speedup
    assert measurer.machine.now == spent
    simulate(space, measurer, 12, store=store)
    assert len({key_of(trial.settings) for trial in store.trials()}) == len(store.trials()) == 12


def test_a_gain_that_only_slicing_shows_is_not_confirmed():
    class Throttled(SimulatedMeasurer):
        def measure(self, request):
            costs = [1 if request.whole else one_knob_pays(plan.settings) for plan in (request.plan, request.reference)]
            return Measurement(*(Sample(cost * self.machine.run({})) for cost in costs))

    job = Job("steps", "python", "/", command=("script",))
    result, _ = simulate(space_of(KNOBS), Throttled(Machine(lambda settings: 1, noise=0.003)), 12, job=job)
    assert result.verdict == "no_gain"
    assert result.candidate_speedup.estimate < 1.02
