"""Several trials beside one reference: each still gets its own figure, its own failure and its own checks."""

import contextlib
import math
import os
import sys
from dataclasses import replace

import pytest

from tests.helpers import lines_of, write
from tests.machines import EVERYTHING, amx_xeon, machine
from tests.measuring import program
from tests.simulation import STEPS_JOB, Machine, SimulatedSteps, simulate, space_of
from tuner._core.failures import Cause, Failure
from tuner._host.host import Host
from tuner._measure import local
from tuner._measure.interface import Measurement, Request
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._measure.scenarios.model import with_workload
from tuner._space.narrow import narrow
from tuner._space.plan import LaunchPlan
from tuner._space.setting import Context
from tuner._space.spec import built_in_space, with_overrides

pytestmark = pytest.mark.thorough

MODEL = """
class Model(nn.Sequential):
    def forward(self, x):
        time.sleep(float(os.environ.get("NAP", 0.12)))
        if "NAN_AFTER" in os.environ and next(calls) > int(os.environ["NAN_AFTER"]):
            return super().forward(x) * torch.nan
        return super().forward(x)

if "OMP_WAIT_POLICY" in os.environ:
    # As if one setting of the host's broke the kernels for one layout.
    from tuner._runtime.backends.support import layers
    layers.channels_last = lambda weight: 2 * weight

calls = iter(range(1 << 30))
model, images = Model(nn.Conv2d(3, 4, 3)).eval(), torch.randn(2, 3, 8, 8)
"""
FACTORY = f"""import os, time, torch, tuner
from torch import nn
print(os.environ.get("NAP"), file=open("starts", "a"), flush=True)
{MODEL}
def build():
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    return tuner.Workload(model, images, loss=torch.mean, optimizer=optimizer)
"""
BASELINE = LaunchPlan()
HOST = Host("simulated", machine([[2]]), EVERYTHING)


def factory(target="infer"):
    return with_workload(
        Job("workload", sys.executable, os.getcwd(), target, in_place=True), f"{write('model.py', FACTORY)}:build"
    )


def script():
    return program(f"{MODEL}\nwith torch.no_grad():\n    while True:\n        model(images)")


@contextlib.contextmanager
def after_the_baseline(job):
    with contextlib.closing(LocalMeasurer(job, scenario_of(job).survey())) as measurer:
        assert measurer.group_size == 1
        assert measurer.measure(Request(BASELINE, BASELINE, cutoff=1e-3)).failure is None
        yield measurer


def beside_the_baseline(cutoff=None, **env):
    return Request(LaunchPlan(env=env), BASELINE, cutoff=cutoff)


@pytest.mark.parametrize("job", [factory, script])
def test_each_trial_of_a_group_gets_its_own_figure_and_a_crash_runs_again_alone(job):
    requests = [beside_the_baseline(1.1, NAP=nap) for nap in ("0.06", "crash", "0.36", "0.12")]
    with after_the_baseline(job()) as measurer:
        quick, crashed, slow, same = measurer.measure_group(requests)
    assert crashed is None
    assert [math.exp(each.log_ratio) for each in (quick, slow, same)] == pytest.approx([0.5, 3, 1], rel=0.25)
    assert (quick.pruned, slow.pruned) == (False, True)


def test_a_wrong_answer_fails_alone_though_the_gate_has_passed_the_same_model():
    changed = {"TUNE_CHANNELS_LAST": "true"}
    broken = LaunchPlan(env=changed | {"OMP_WAIT_POLICY": "passive"})
    with after_the_baseline(factory()) as measurer:
        wrong, right = measurer.measure_group([Request(broken, BASELINE), beside_the_baseline(1e-3, **changed)])
        assert wrong.failure.cause is Cause.ACCURACY and right.failure is None
        assert len(lines_of("starts")) == 4
        assert measurer.measure(Request(broken, BASELINE, cutoff=1e-3)).failure.cause is Cause.ACCURACY


def test_a_nan_in_a_turn_counts_against_its_trial_and_no_other():
    with after_the_baseline(factory()) as measurer:
        sound, faulty = measurer.measure_group([beside_the_baseline(NAP="0.06"), beside_the_baseline(NAN_AFTER="4")])
    assert sound is None and faulty.failure.cause is Cause.NAN


def test_a_fused_update_is_seen_in_a_trial_that_skips_the_gate():
    request = beside_the_baseline(1e-3, TUNE_FUSED_OPTIMIZER="true")
    with after_the_baseline(factory("train")) as measurer:
        assert all(measurer.measure(request).sample.fast_path.fused_optimizer for _ in range(2))


@pytest.mark.quick
def test_of_equal_settings_those_with_fewer_changes_win():
    simulated = Machine(lambda s: (0.8 if s["A"] else 1) * (0.995 if s["B"] else 1), noise=0)
    space = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0})
    result, _ = simulate(space, SimulatedSteps(simulated), 4, job=STEPS_JOB)
    assert result.plan.settings == {"A": 1, "B": 0}


@pytest.mark.quick
def test_a_group_is_as_large_as_memory_and_a_trial_timeout_allow(monkeypatch):
    sizes, work = [], SimulatedSteps(Machine(lambda settings: 1), lambda settings: 100)
    monkeypatch.setattr(type(scenario_of(STEPS_JOB)), "work", lambda *_: work)
    for room, limit in ((500, None), (1000, None), (10_000, None), (10_000, 60)):
        monkeypatch.setattr(local, "memory_for_trials", lambda hardware, room=room: room)
        with contextlib.closing(LocalMeasurer(replace(STEPS_JOB, trial_timeout=limit), HOST)) as measurer:
            measurer.measure(Request(BASELINE, BASELINE))
            sizes.append(measurer.group_size)
    assert sizes == [1, 2, 4, 1]


@pytest.mark.quick
def test_a_guess_waits_for_the_trials_that_it_builds_on():
    def cost(settings):
        return (0.5 if settings["dtype"] == "bf16" else 1) * 0.99 ** (settings.get("instances_per_socket") or 0)

    def first_guesses(group_size):
        measurer = SimulatedSteps(Machine(cost, noise=0))
        measurer.group_size = group_size
        space = narrow(built_in_space("infer"), Context(amx_xeon(), EVERYTHING), {})
        return simulate(space, measurer, 13, job=STEPS_JOB)[1].trials()

    alone, grouped = first_guesses(1), first_guesses(4)
    assert [trial.settings for trial in grouped] == [trial.settings for trial in alone]
    assert {trial.group for trial in alone} == {1} and max(trial.group for trial in grouped) == 4


@pytest.mark.quick
def test_the_search_waits_for_a_first_compilation_and_for_no_later_one():
    measurer, groups = SimulatedSteps(Machine(lambda settings: 1)), []
    measurer.measure_group = lambda requests: (
        groups.append(requests) or SimulatedSteps.measure_group(measurer, requests)
    )
    spec = with_overrides(built_in_space("infer"), ["backend=compile"], set())
    space = narrow(spec, Context(amx_xeon(), EVERYTHING), {})
    trials = simulate(space, measurer, 30, job=STEPS_JOB)[1].trials()
    compilations = {space.plan(trial.settings).compilation: trial.settings for trial in reversed(trials)}
    followed = [each.plan for group in groups if group[0].cutoff for each in group[:-1] if each.plan.compilation]
    assert followed and not any(plan.settings == compilations[plan.compilation] for plan in followed)


@pytest.mark.quick
def test_a_compiled_trial_joins_a_group_once_its_code_is_cached(monkeypatch):
    work = SimulatedSteps(Machine(lambda settings: 1), lambda settings: 100)
    monkeypatch.setattr(type(scenario_of(STEPS_JOB)), "work", lambda *_: work)
    variants = ({}, {"OMP_WAIT_POLICY": "ACTIVE"}, {"KMP_BLOCKTIME": "1"}, {"TUNE_DTYPE": "bf16"})
    first, *others = (beside_the_baseline(TUNE_BACKEND="compile", **env) for env in variants)
    with contextlib.closing(LocalMeasurer(STEPS_JOB, HOST)) as measurer:
        measurer.measure(Request(BASELINE, BASELINE))
        assert measurer.measure_group(others) == [None] * 3
        measurer.measure(first)
        assert [each is not None for each in measurer.measure_group(others)] == [True, True, False]


@pytest.mark.quick
def test_a_trial_that_the_timeout_cuts_off_is_not_blamed_though_its_group_was_quick():
    simulated = Machine(lambda settings: 1, noise=0)
    measurer, were_cut = SimulatedSteps(simulated), []

    def measure_group(requests):
        if were_cut:
            return SimulatedSteps.measure_group(measurer, requests)
        were_cut.append(requests[-1].plan.settings)
        return [*(SimulatedSteps.measure_group(measurer, requests[:1]) * (len(requests) - 1)), None]

    def measure(request):
        if were_cut != [request.plan.settings]:
            return SimulatedSteps.measure(measurer, request)
        were_cut.append(None)
        simulated.now += request.time_limit
        return Measurement(failure=Failure(Cause.TIMEOUT, "it was not done"))

    def slow_at_first(request):
        simulated.now += 0 if were_cut else 50
        return measure(request)

    measurer.measure_group, measurer.measure = measure_group, slow_at_first
    space = space_of({"A": range(9), "B": range(9)}, {"A": 0, "B": 0})
    trials = simulate(space, measurer, 12, timeout=2000, job=STEPS_JOB)[1].trials()
    assert len(were_cut) == 2 and not any(trial.failure for trial in trials)


@pytest.mark.quick
def test_cold_processes_flatter_and_condemn_no_trial():
    simulated = Machine(lambda s: 0.8 if s["A"] == 1 else 1, noise=0.005, cold=2)
    space = space_of({"A": range(3), "B": range(3)}, {"A": 0, "B": 0})
    trials = simulate(space, SimulatedSteps(simulated), 9, job=STEPS_JOB)[1].trials()[1:]
    assert [each.speedup for each in trials] == pytest.approx(
        [1 / simulated.cost(t.settings) for t in trials], rel=0.05
    )


@pytest.mark.quick
def test_each_setting_is_said_to_give_what_it_does():
    simulated = Machine(lambda s: (0.8 if s["A"] else 1) * (0.93 if s["B"] else 1), noise=0.002)
    space = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0})
    result, _ = simulate(space, SimulatedSteps(simulated), 4, job=STEPS_JOB)
    assert {each.name: each.gain for each in result.effects} == pytest.approx({"A": 1.25, "B": 1.075}, rel=0.02)


class LuckyHeaps(SimulatedSteps):
    """Each measurement has a reference of its own, and glibc slows each process by its own amount."""

    keeps_reference = False

    def __init__(self, seed):
        super().__init__(Machine(self.cost, seed, noise=0.002))

    def cost(self, settings):
        luck = self.machine.random.uniform(1, 1.3) if settings["allocator"] == "system" else 1
        return luck * (0.9 if settings["channels_last"] else 1)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(3))
def test_the_right_settings_are_chosen_though_each_baseline_has_its_own_speed(seed):
    space = narrow(built_in_space("script"), Context(amx_xeon(), EVERYTHING, hooked=True), {})
    settings = simulate(space, LuckyHeaps(seed), 24, seed, job=STEPS_JOB)[0].plan.settings
    assert settings["channels_last"] and settings["allocator"] != "system"
