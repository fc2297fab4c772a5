"""Which settings a study exports, and what it says that each gives. All simulated."""

import math
import statistics

import optuna
import pytest

from tests.machines import EVERYTHING, amx_xeon, machine
from tests.simulation import JOB, STEPS_JOB, Machine, SimulatedMeasurer, SimulatedSteps, simulate, space_of
from tuner._core.failures import Cause, Failed
from tuner._measure.interface import Purpose, Sample
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.space import THREADS, key_of
from tuner._space.spec import built_in_space
from tuner._storage.store import Store

pytestmark = pytest.mark.quick
SPACE = narrow(built_in_space("infer"), Context(amx_xeon(), EVERYTHING), {})
TWO = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0})
MINOR = {"huge_pages": True, "omp_proc_bind": "close", "omp_wait_policy": "active", "gomp_spincount": 10_000}
INTEL = {"openmp": "intel", "kmp_affinity": "compact", "kmp_blocktime": 20}


def cost_with(**gains):
    return lambda settings: 1 / math.prod(gains.get(name, 1) for name in SPACE.changes(settings))


def after_one_trial(choice, measurer, space=SPACE):
    """The result of a study whose search has tried nothing else."""
    store = Store(optuna.storages.InMemoryStorage(), "simulated", None)
    store.begin(JOB, {}, 0)
    store.study.enqueue_trial(choice)
    return simulate(space, measurer, 1, store=store)[0]


def gains_left(choice, simulated):
    result = after_one_trial(choice | {"dtype": "bf16"}, SimulatedMeasurer(simulated))
    return {effect.name: effect.gain for effect in result.effects}


@pytest.mark.parametrize(("gain", "least", "most"), [(1.05, 0.9, 1), (1, 0, 0.06)])
def test_under_noise_a_setting_worth_five_percent_stays_and_an_idle_one_goes(gain, least, most):
    machines = [Machine(lambda s: 0.5 ** s["A"] / gain ** s["B"], seed) for seed in range(50)]
    kept = [simulate(TWO, SimulatedMeasurer(each), 4)[0].plan.settings["B"] for each in machines]
    assert least <= statistics.mean(kept) <= most


def test_stalls_cost_the_winner_no_setting():
    machines = [Machine(lambda s: 0.5 ** s["A"] * 0.8 ** s["B"], seed, stalls=0.08) for seed in range(30)]
    exported = [simulate(TWO, SimulatedMeasurer(each), 4)[0].plan.settings for each in machines]
    assert exported.count({"A": 1, "B": 1}) >= 28


def test_minor_settings_that_give_a_little_are_told_from_idle_ones_beside_them():
    cost = cost_with(dtype=2, huge_pages=1.05, omp_proc_bind=1.05)
    left = [gains_left(MINOR, Machine(cost, seed)) for seed in range(20)]
    shares = {name: statistics.mean(name in each for each in left) for name in MINOR}
    assert min(shares["huge_pages"], shares["omp_proc_bind"]) >= 0.8
    assert max(shares["omp_wait_policy"], shares["gomp_spincount"]) <= 0.15


def test_a_runtime_stays_for_the_sake_of_its_variable_and_each_gain_is_right():
    left = gains_left(INTEL | {"huge_pages": True}, Machine(cost_with(dtype=2, kmp_affinity=1.08), noise=0.001))
    assert left == pytest.approx({"dtype": 2, "openmp": 1.08, "kmp_affinity": 1.08}, rel=0.02)


def test_of_two_settings_that_mend_the_same_thing_one_stays():
    def cost(settings):
        is_mended = settings["huge_pages"] or settings["allocator"] != "system"
        return cost_with(dtype=2)(settings) / (1.1 if is_mended else 1)

    left = gains_left(MINOR | {"allocator": "tcmalloc"}, Machine(cost, noise=0.001)).keys()
    assert left in ({"dtype", "allocator"}, {"dtype", "huge_pages"})


def test_settings_that_crash_apart_stay_together():
    def cost(settings):
        if (settings.get("omp_proc_bind") is None) == settings["huge_pages"]:
            raise Failed(Cause.CRASH, "it crashed")
        return cost_with(dtype=2, huge_pages=1.08)(settings)

    assert gains_left(MINOR, Machine(cost, noise=0.001)).keys() == {"dtype", "huge_pages", "omp_proc_bind"}


@pytest.mark.parametrize(("seen", "stays"), [("2", False), ("1", True)])
def test_a_thread_count_that_the_baseline_was_seen_to_have_goes_whatever_it_reads(seen, stays):
    class Seen(SimulatedMeasurer):
        def sample(self, runner, cost):
            return Sample(cost, applied={"threads": seen})

    def cost(settings):
        return (0.5 if settings["backend"] == "packed" else 1) * {2: 0.8, 1: 2}.get(settings.get(THREADS), 1)

    space = narrow(built_in_space("infer"), Context(machine([[2]]), EVERYTHING), {})
    result = after_one_trial({"backend": "packed", THREADS: 2}, Seen(Machine(cost, noise=0)), space)
    assert (THREADS in result.plan.settings) == stays


def test_changes_that_only_ever_ran_together_are_given_no_gain_of_their_own():
    class Slow(Machine):
        def run(self, settings):
            self.now += 10_000
            return super().run(settings)

    gains = gains_left({"allocator": "tcmalloc"}, Slow(cost_with(dtype=1.5), noise=0.001))
    assert gains.get("allocator") is None


def test_a_clear_loser_is_never_confirmed():
    measurer = SimulatedMeasurer(Machine(lambda s: 1.5 if s["A"] or s["B"] else 1))
    result, store = simulate(TWO, measurer, 4)
    assert (result.verdict, result.conclusive, result.candidate_speedup) == ("no_gain", True, None)
    assert not any(pair.purpose is Purpose.CLAIM for pair in store.pairs())


def test_slow_launches_get_fewer_comparisons():
    class Slow(Machine):
        def run(self, settings):
            self.now += 20
            return super().run(settings)

    def comparisons(kind):
        machines = (kind(lambda s: 0.5 ** s["A"], seed) for seed in range(8))
        pairs = [pair for each in machines for pair in simulate(TWO, SimulatedMeasurer(each), 4)[1].pairs()]
        return sum(pair.purpose is Purpose.CHOICE for pair in pairs)

    assert comparisons(Slow) < comparisons(Machine) / 2


@pytest.mark.parametrize("purpose", [Purpose.CHOICE, Purpose.CLAIM])
def test_a_resume_loses_no_measurement(purpose):
    class Interrupted(SimulatedMeasurer):
        def measure(self, request):
            if request.purpose is purpose and sum(pair.purpose is purpose for pair in store.pairs()) == 1:
                raise KeyboardInterrupt
            return super().measure(request)

    class Counted(SimulatedMeasurer):
        claims = 0

        def measure(self, request):
            self.claims += request.purpose is Purpose.CLAIM
            return super().measure(request)

    simulated = Machine(lambda s: 0.5 ** s["A"] * 0.97 ** s["B"], noise=0.02)
    store = Store(optuna.storages.InMemoryStorage(), "simulated", None)
    with pytest.raises(KeyboardInterrupt):
        simulate(TWO, Interrupted(simulated), 4, store=store)
    chosen_by, resumed = [pair for pair in store.pairs() if pair.purpose is Purpose.CHOICE], Counted(simulated)
    result, _ = simulate(TWO, resumed, 4, store=store)
    assert store.pairs()[: len(chosen_by)] == chosen_by
    assert resumed.claims == result.winner.pairs - (purpose is Purpose.CLAIM)


def test_slow_comparisons_end_once_the_rivals_are_within_a_tie():
    class Slow(Machine):
        def run(self, settings):
            self.now += 6
            return super().run(settings)

    counts = []
    for seed in range(8):
        result, store = simulate(SPACE, SimulatedMeasurer(Slow(cost_with(dtype=2), seed, noise=0.02)), 25, seed)
        assert "dtype" in SPACE.changes(result.plan.settings)
        counts.append(sum(pair.purpose is Purpose.CHOICE for pair in store.pairs()))
    assert statistics.mean(counts) <= 14, counts


@pytest.mark.parametrize("seed", range(4))
def test_the_only_candidate_is_not_lost_to_a_stall_in_its_trial(seed):
    space = space_of({"A": ["a", "b"]}, {"A": "a"})

    class StallsOnce(Machine):
        def run(self, settings):
            is_first = settings["A"] == "b" and key_of(settings) not in self.warm
            return super().run(settings) * (5 if is_first else 1)

    measurer = SimulatedSteps(StallsOnce(lambda settings: 0.27 if settings["A"] == "b" else 1, seed))
    result, _ = simulate(space, measurer, 2, seed, job=STEPS_JOB)
    assert result.verdict == "faster" and result.speedup.estimate == pytest.approx(3.7, rel=0.15)
