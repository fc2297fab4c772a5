"""No trial goes to what is already known, and a study knows how much it has left. All simulated."""

import math
import re
from collections import Counter
from pathlib import Path

import optuna
import pytest

from tests.machines import AVX2, EVERYTHING, amx_xeon, machine
from tests.simulation import STEPS_JOB, Machine, SimulatedMeasurer, SimulatedSteps, simulate, space_of
from tuner._core.failures import Cause, Failed
from tuner._measure.job import Job
from tuner._results.result import is_fp32
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.spec import built_in_space
from tuner._storage.store import Store
from tuner._study.observer import Observer

pytestmark = pytest.mark.quick
SKYLAKE = machine([[4]], flags=f"{AVX2} avx512f avx512bw avx512vl avx512dq")


def tried(hardware, cost, trials=40, **options):
    space = narrow(built_in_space("infer"), Context(hardware, EVERYTHING), {})
    return simulate(space, SimulatedMeasurer(Machine(cost)), trials, **options)[1].trials()


def test_emulated_bf16_gets_one_trial():
    trials = tried(SKYLAKE, lambda settings: 1.15 if settings["dtype"] == "bf16" else 1)
    assert sum(trial.settings["dtype"] == "bf16" for trial in trials) == 1


@pytest.mark.parametrize(("bf16_time", "winner"), [(0.7, "bf16"), (1.5, "fp32")])
def test_generation_tries_bf16_on_avx2_but_never_with_packed_weights(bf16_time, winner):
    def cost(settings):
        return bf16_time if settings["dtype"] == "bf16" else 1

    space = narrow(built_in_space("generate"), Context(machine([[4]]), EVERYTHING, generates=True), {})
    result, store = simulate(space, SimulatedMeasurer(Machine(cost)), 30)
    backends = [trial.settings["backend"] for trial in store.trials() if trial.settings["dtype"] == "bf16"]
    assert result.plan.settings["dtype"] == winner
    assert set(backends) == {"eager", "compile"} if winner == "bf16" else backends == ["eager"]
    assert all("cannot hold the cache" in row.refused for row in result.backends if row.backend == "onnxruntime")


def test_a_cap_that_leaves_fp32s_kernels_as_they_are_gets_one_trial_at_most():
    def cost(settings):
        return (1 if settings["dtype"] == "fp32" else 2) * (0.9 if settings.get("isa") else 1)

    exact = [trial.settings for trial in tried(amx_xeon(), cost, 50) if is_fp32(trial.settings)]
    caps = Counter(settings.get("isa") for settings in exact)
    assert {cap for cap, count in caps.items() if count > 1} == {None, "AVX2"}


def test_other_work_leaves_bf16_out_on_avx2():
    assert {trial.settings["dtype"] for trial in tried(machine([[4]]), lambda settings: 1, 8)} == {"fp32"}


@pytest.mark.parametrize(("one_thread", "launches"), [(2, 1), (6, 2)])
def test_a_slow_trial_runs_again_unless_fewer_cores_explain_it(one_thread, launches):
    launched = []

    def cost(settings):
        launched.append(settings["OMP_NUM_THREADS"])
        return one_thread if settings["OMP_NUM_THREADS"] == 1 else 1

    class SearchOnly(Observer):
        def trial(self, *_):
            self.launches = launched.count(1)

    space, observer = space_of({"OMP_NUM_THREADS": [1, 2]}, {"OMP_NUM_THREADS": 2}), SearchOnly()
    simulate(space, SimulatedSteps(Machine(cost, noise=0)), 2, job=STEPS_JOB, observer=observer)
    assert observer.launches == launches


def test_a_backend_that_the_gate_refused_is_not_tried_again_in_that_dtype():
    def cost(settings):
        if settings["backend"] == "traced":
            raise Failed(Cause.ACCURACY, "its outputs moved")
        return 1

    refused = [trial.settings["dtype"] for trial in tried(amx_xeon(), cost) if trial.failure]
    assert refused and len(refused) == len(set(refused))


@pytest.mark.parametrize(("gain", "backend"), [(1, "eager"), (1.1, "compile")])
def test_compiling_gets_many_launches_only_if_it_is_ahead(gain, backend):
    launched = []

    def cost(settings):
        launched.append(settings["backend"])
        simulated.now += 30 * (settings["backend"] == "compile")
        return (0.8 if settings["allocator"] == "tcmalloc" else 1) / (gain if settings["backend"] == "compile" else 1)

    space = narrow(built_in_space("train"), Context(machine([[2]], flags=AVX2), EVERYTHING, training=True), {})
    simulated = Machine(cost, noise=0.001)
    result, _ = simulate(space, SimulatedMeasurer(simulated), 30)
    assert result.plan.settings["backend"] == backend and (launched.count("compile") <= 2) == (gain == 1)


@pytest.mark.parametrize(("seed", "jemalloc"), [(0, 1.25), (1, 1.25), (2, 1.5)])
def test_the_best_of_the_hosts_settings_reach_a_compiled_winner(seed, jemalloc):
    def cost(settings):
        gains = {"backend": {"compile": 1.15}, "allocator": {"tcmalloc": 1.1, "jemalloc": jemalloc}}
        return 1 / math.prod(values.get(settings[name], 1) for name, values in gains.items())

    space = narrow(built_in_space("train"), Context(machine([[2]], flags=AVX2), EVERYTHING, training=True), {})
    result, _ = simulate(space, SimulatedMeasurer(Machine(cost, seed, noise=0.005)), 50, seed)
    assert cost(result.plan.settings) == pytest.approx(1 / 1.15 / jemalloc)


def test_every_backend_is_tried_on_the_same_cores_before_the_hosts_settings():
    early = tried(amx_xeon(), lambda settings: 1, 16)[7:13]
    assert len({trial.settings["backend"] for trial in early}) == 6
    assert len({trial.settings.get("instances_per_socket") for trial in early}) == 1


def test_without_trials_a_flat_search_ends_early_and_stays_ended():
    space = narrow(built_in_space("infer"), Context(SKYLAKE, EVERYTHING), {})
    measurer = SimulatedMeasurer(Machine(lambda s: 0.5 if s["backend"] == "packed" else 1, noise=0.005))
    result, store = simulate(space, measurer, None)
    spent = measurer.machine.now
    assert result.verdict == "faster" and len(store.trials()) < 30
    simulate(space, measurer, None, store=store)
    assert measurer.machine.now == spent


def test_without_trials_a_search_that_keeps_gaining_goes_on():
    first_seen = {}
    measurer = SimulatedMeasurer(Machine(lambda s: 0.9 ** first_seen.setdefault(s["A"], len(first_seen)), noise=0))
    assert len(simulate(space_of({"A": range(99)}), measurer, None)[1].trials()) == 50


def test_a_later_study_tries_the_earlier_winner_first_and_confirms_afresh():
    def study(name, gain):
        def cost(settings):
            return 1 / gain if settings["backend"] == "traced" else 1

        space = narrow(built_in_space("infer"), Context(SKYLAKE, EVERYTHING), {})
        store = Store(optuna.storages.InMemoryStorage(), name, Path(name))
        job = Job("wall", "python", "/", command=(name,))
        return simulate(
            space, SimulatedMeasurer(Machine(cost, noise=0.005)), 15 if name == "a" else 2, store=store, job=job
        )[0]

    assert study("a", 2).plan.settings["backend"] == "traced"
    later = study("b", 1.5)
    assert later.plan.settings["backend"] == "traced" and later.speedup.estimate == pytest.approx(1.5, rel=0.03)
    assert study("c", 1).verdict == "no_gain"


def test_an_earlier_winner_that_compiles_comes_after_the_usual_advice():
    def backends(name, trials):
        space = narrow(built_in_space("generate"), Context(SKYLAKE, EVERYTHING, generates=True), {})
        measurer = SimulatedMeasurer(Machine(lambda settings: 0.5 if settings["backend"] == "compile" else 1))
        store = Store(optuna.storages.InMemoryStorage(), name, Path(name))
        simulate(space, measurer, trials, store=store, job=Job("wall", "python", "/", command=(name,)))
        return [trial.settings["backend"] for trial in store.trials()]

    assert backends("a", 15).index("compile") > 3
    assert backends("b", 6).index("compile") == 3
    assert backends("c", 2) == ["eager", "compile"]


def forecasts(space, simulated, seed=0):
    """For each of 50 trials, the time left that was stated, as a share of the true one."""
    ends = []

    class Forecasts(Observer):
        def trial(self, trial, best, total, seconds_left):
            ends.append((simulated.now, seconds_left))

    simulate(space, SimulatedMeasurer(simulated), 50, seed, observer=Forecasts())
    return [left / (simulated.now - then) for then, left in ends]


def test_the_time_left_is_about_right_from_the_first_trials():
    space = narrow(built_in_space("infer"), Context(amx_xeon(), EVERYTHING), {})
    shares = forecasts(space, Machine(lambda s: 0.5 if s["dtype"] == "bf16" else 1, noise=0.01))
    assert all(0.75 < share < 1.25 for share in shares[4:25])


def test_the_time_left_counts_a_leader_that_is_slow_to_start():
    class SlowToCompile(Machine):
        def run(self, settings):
            self.now += 5 * (settings["backend"] == "compile")
            return super().run(settings)

    def cost(settings):
        return (0.8 if settings["backend"] == "compile" else 1) * (0.8 if settings["allocator"] == "tcmalloc" else 1)

    space = narrow(built_in_space("train"), Context(machine([[2]], flags=AVX2), EVERYTHING, training=True), {})
    assert all(0.75 < share < 1.4 for share in forecasts(space, SlowToCompile(cost, 1, noise=0.01), 1)[10:25])


@pytest.mark.parametrize(("gain", "verdict"), [(1, "no_gain"), (1.3, "faster")])
def test_steps_under_stalls_and_cold_caches_get_the_true_verdict(gain, verdict):
    def answer(seed):
        simulated = Machine(lambda s: 1 / gain if s["A"] == 1 else 1, seed, drift=0.1, stalls=0.05, cold=2)
        return simulate(space_of({"A": range(4)}, {"A": 0}), SimulatedSteps(simulated), 4, job=STEPS_JOB)[0].verdict

    assert [answer(seed) for seed in range(10)].count(verdict) >= (10 if gain == 1 else 9)


def test_the_timeout_to_allow_is_well_above_the_one_that_the_finals_have_just_used_up():
    space, ran_out = space_of({"A": ["a", "b"]}, {"A": "a"}), 0
    for seed in range(6):
        measurer = SimulatedSteps(Machine(lambda settings: 0.96 if settings["A"] == "b" else 1, seed, noise=0.08))
        result, _ = simulate(space, measurer, 2, seed, timeout=150, job=STEPS_JOB)
        if found := re.search(r"After (\d+) s.*within the noise.*--timeout (\d+)([sm])", result.reason):
            ran_out += 1
            assert int(found[2]) * {"s": 1, "m": 60}[found[3]] > 1.5 * int(found[1])
    assert ran_out
