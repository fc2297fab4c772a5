"""Which of a winner's settings stay, and how many pairs it takes to tell. All simulated."""

import itertools
import math
import statistics

import pytest

from tests.machines import EVERYTHING, amx_xeon, machine
from tests.simulation import JOB, Machine, SimulatedMeasurer, space_of
from tuner._core.failures import Cause, Failed
from tuner._measure.interface import Measurement, Sample
from tuner._results.result import Trial
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.space import THREADS
from tuner._space.spec import built_in_space
from tuner._study.ablation import Ablation
from tuner._study.comparison import MOST_REPEATS, Comparison
from tuner._study.experiment import Experiment
from tuner._study.noise import Noise
from tuner._study.race import Finalist, race

pytestmark = pytest.mark.quick
SPACE = narrow(built_in_space("infer"), Context(amx_xeon(), EVERYTHING), {})
MINOR = {"huge_pages": True, "omp_proc_bind": "close", "omp_wait_policy": "active", "gomp_spincount": 10_000}
INTEL = {"openmp": "intel", "kmp_affinity": "compact", "kmp_blocktime": 20}


class Counting(SimulatedMeasurer):
    def __init__(self, simulated):
        super().__init__(simulated)
        self.asked = []

    def measure(self, request):
        self.asked.append(request.plan.settings)
        return super().measure(request)


def cost_with(**gains):
    return lambda settings: 1 / math.prod(gains.get(name, 1) for name in SPACE.changes(settings))


def trial_of(number, choice, cost):
    settings = SPACE.resolve(choice)
    return Trial(number, settings, "complete", math.log(cost(settings)), Sample(1))


def ablated(space, winner, measurer, trials=(), nulls=()):
    """What is left of the winner, and what each setting is said to give."""
    finalist = Finalist(winner, Sample(1), math.log(measurer.machine.cost(winner)), [])
    ablation = Ablation(Experiment(JOB, measurer), space, finalist, Noise(nulls), set(), trials)
    effects = ablation.run()
    return ablation.settings, {effect.name: effect.gain for effect in effects}


def compared(space, winner, simulated, trials=()):
    finalist, measurer = Finalist(winner, Sample(1), math.log(simulated.cost(winner)), []), Counting(simulated)
    return Comparison(Experiment(JOB, measurer), space, finalist, Noise(), set(), trials), measurer


def gains_left(choice, simulated):
    return ablated(SPACE, SPACE.resolve(choice | {"dtype": "bf16"}), SimulatedMeasurer(simulated))[1]


@pytest.mark.parametrize(("gain", "least", "most"), [(1.05, 0.84, 1), (1, 0, 0.13)])
def test_under_noise_a_setting_worth_five_percent_mostly_stays_and_an_idle_one_goes(gain, least, most):
    space = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0})
    machines = [Machine(lambda s: 0.5 ** s["A"] / gain ** s["B"], seed) for seed in range(500)]
    kept = [ablated(space, {"A": 1, "B": 1}, SimulatedMeasurer(each))[0]["B"] for each in machines]
    assert least <= sum(kept) / len(kept) <= most


@pytest.mark.parametrize(("one_thread", "launches"), [(2, 1), (6, 2)])
def test_a_large_loss_is_measured_again_unless_fewer_cores_explain_it(one_thread, launches):
    space = space_of({"OMP_NUM_THREADS": [1, 2]}, {"OMP_NUM_THREADS": 128})
    measurer = Counting(Machine(lambda s: one_thread if s["OMP_NUM_THREADS"] == 1 else 1, noise=0))
    assert ablated(space, {"OMP_NUM_THREADS": 2}, measurer)[0] == {"OMP_NUM_THREADS": 2}
    assert measurer.asked.count({"OMP_NUM_THREADS": 1}) == launches


@pytest.mark.parametrize(("others", "launches"), [((1.02, 0.98), 1), ((1.02, 0.52), 2)])
def test_losing_the_whole_gain_is_no_surprise_if_no_trial_did_well_without_the_setting(others, launches):
    space = space_of({"A": [0, 1], "B": [0, 1, 2, 3]}, {"A": 0, "B": 0})
    trials = [Trial(b, {"A": 0, "B": b}, "complete", math.log(time), Sample(1)) for b, time in enumerate(others, 2)]
    comparison, measurer = compared(space, {"A": 1, "B": 1}, Machine(lambda s: 0.5 ** s["A"], noise=0), trials)
    assert comparison.measure({"A": 0, "B": 1}, "") == (pytest.approx(math.log(2)), True)
    assert len(measurer.asked) == launches


@pytest.mark.parametrize(("gain", "stays"), [(1.018, True), (1.012, False)])
def test_a_close_call_ends_once_it_is_measured_precisely(gain, stays):
    space = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0})
    comparison, measurer = compared(space, {"A": 1, "B": 1}, Machine(lambda s: 1 / gain ** s["B"], noise=0))
    assert comparison.measure({"A": 1, "B": 0}, "")[1] == stays and len(measurer.asked) < MOST_REPEATS


@pytest.mark.parametrize(
    ("figures", "stays"),
    [([-0.85, 0.38, 0.22], True), ([-0.85, -0.83, 0.26], True), ([-0.85] * 4, False)],
    ids=["one stall", "two stalls", "a real loss"],
)
def test_stalls_of_the_winner_do_not_cost_it_a_setting(figures, stays):
    space = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0})
    comparison, measurer = compared(space, {"A": 1, "B": 1}, Machine(lambda settings: 1))
    figures = itertools.chain(figures, itertools.repeat(figures[-1]))
    measurer.measure = lambda request: Measurement(Sample(math.exp(next(figures))), Sample(1))
    assert comparison.measure({"A": 0, "B": 1}, "")[1] == stays


def test_an_unsteady_baseline_does_not_hide_what_a_setting_gives_the_winner():
    space = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0})
    machines = [Machine(lambda s: 0.5 ** s["A"] / 1.035 ** s["B"], seed, noise=0.007) for seed in range(20)]
    assert all(ablated(space, {"A": 1, "B": 1}, SimulatedMeasurer(each), nulls=[0.25])[0]["B"] for each in machines)


@pytest.mark.parametrize(("times", "is_measured"), [((2, 2), False), ((2,), True), ((2, 1.1), True)])
def test_fewer_threads_are_measured_unless_the_search_has_shown_them_slow_twice(times, is_measured):
    space = space_of({"OMP_NUM_THREADS": [1, 2], "A": [0, 1, 2]}, {"OMP_NUM_THREADS": 128, "A": 0})
    rows = [(2, 0, 1), *((1, index + 1, time) for index, time in enumerate(times))]
    trials = [Trial(a, {"OMP_NUM_THREADS": n, "A": a}, "complete", math.log(time), Sample(1)) for n, a, time in rows]
    measurer = Counting(Machine(lambda s: 2 if s["OMP_NUM_THREADS"] == 1 else 1, noise=0))
    assert ablated(space, trials[0].settings, measurer, trials)[0] == trials[0].settings
    assert bool(measurer.asked) == is_measured


@pytest.mark.parametrize("stalls", [0, 0.05])
def test_minor_settings_that_give_a_little_are_told_from_idle_ones_beside_them(stalls):
    cost = cost_with(dtype=2, huge_pages=1.04, omp_proc_bind=1.04)
    left = [gains_left(MINOR, Machine(cost, seed, stalls=stalls)) for seed in range(300)]
    shares = {name: statistics.mean(name in each for each in left) for name in MINOR}
    assert min(shares["huge_pages"], shares["omp_proc_bind"]) > 0.78
    assert max(shares["omp_wait_policy"], shares["gomp_spincount"]) < 0.13


def test_a_runtime_stays_for_the_sake_of_its_variable_and_each_gain_is_right():
    left = gains_left(INTEL | {"huge_pages": True}, Machine(cost_with(dtype=2, kmp_affinity=1.08), noise=0.001))
    assert left == pytest.approx({"dtype": 2, "openmp": 1.08, "kmp_affinity": 1.08}, rel=0.01)


def test_small_losses_do_not_add_up_unseen():
    cost = cost_with(dtype=2, **dict.fromkeys(MINOR, 1.012))
    assert len(gains_left(MINOR, Machine(cost, noise=0.0005)).keys() & MINOR.keys()) >= 2


def test_of_two_settings_that_mend_the_same_thing_one_stays():
    def cost(settings):
        return cost_with(dtype=2)(settings) / (
            1.1 if settings["huge_pages"] or settings["allocator"] != "system" else 1
        )

    assert gains_left(MINOR | {"allocator": "tcmalloc"}, Machine(cost, noise=0.001)).keys() == {"dtype", "allocator"}


def test_minor_settings_that_crash_apart_stay_together():
    def cost(settings):
        if (settings.get("omp_proc_bind") is None) == settings["huge_pages"]:
            raise Failed(Cause.CRASH, "it crashed")
        return cost_with(dtype=2, huge_pages=1.08)(settings)

    assert gains_left(MINOR, Machine(cost, noise=0.001)).keys() == {"dtype", "huge_pages", "omp_proc_bind"}


@pytest.mark.parametrize(("beside", "is_measured"), [(INTEL, False), ({"backend": "packed"}, True)])
def test_two_trials_of_the_search_settle_a_setting_only_if_they_are_like_the_winner(beside, is_measured):
    cost, winner = cost_with(dtype=2, allocator=1.2), {"dtype": "bf16", "allocator": "tcmalloc"}
    trials = [trial_of(0, winner | beside, cost), trial_of(1, {"dtype": "bf16"} | beside, cost)]
    measurer = Counting(Machine(cost, noise=0))
    gains = ablated(SPACE, SPACE.resolve(winner), measurer, trials)[1]
    assert gains["allocator"] == pytest.approx(1.2)
    assert any(settings["allocator"] == "system" for settings in measurer.asked) == is_measured


@pytest.mark.parametrize(("seen", "stays"), [("2", False), ("1", True)])
def test_a_thread_count_that_the_baseline_was_seen_to_have_goes_whatever_it_reads(seen, stays):
    space = narrow(built_in_space("infer"), Context(machine([[2]]), EVERYTHING), {})
    baseline = Trial(0, space.baseline, "complete", 0, Sample(1, applied={"threads": seen}), is_baseline=True)
    lucky = Machine(lambda s: (0.5 if s["backend"] == "packed" else 1) * (0.8 if s.get(THREADS) == 2 else 1), noise=0)
    winner = space.resolve({"backend": "packed", THREADS: 2})
    assert (THREADS in ablated(space, winner, SimulatedMeasurer(lucky), [baseline])[0]) == stays


@pytest.mark.parametrize(("rival", "launches"), [({"huge_pages": True}, 2), ({"allocator": "tcmalloc"}, 4)])
def test_finalists_that_differ_only_in_minor_settings_race_once(rival, launches):
    cost, measurer = cost_with(dtype=2), Counting(Machine(cost_with(dtype=2), noise=0))
    trials = [trial_of(0, {"dtype": "bf16"}, cost), trial_of(1, {"dtype": "bf16"} | rival, cost)]
    assert race(Experiment(JOB, measurer), SPACE, trials, Noise()).settings == trials[0].settings
    assert len(measurer.asked) == launches


@pytest.mark.parametrize(("gain", "keeps_them"), [(1.015, False), (1.05, True)])
def test_a_finalist_with_many_more_changes_must_be_ahead_by_more_than_a_tie(gain, keeps_them):
    cost = cost_with(dtype=2, huge_pages=gain)
    trials = [trial_of(0, {"dtype": "bf16"}, cost), trial_of(1, {"dtype": "bf16"} | MINOR, cost)]
    winner = race(Experiment(JOB, SimulatedMeasurer(Machine(cost, noise=0))), SPACE, trials, Noise())
    assert winner.settings == trials[keeps_them].settings
