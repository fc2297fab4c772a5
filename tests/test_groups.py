"""Several trials beside one reference: each still gets its own figure, its own failure and its own checks."""

import contextlib
import math
import os
import sys

import pytest

from tests.helpers import lines_of, write
from tests.machines import EVERYTHING, amx_xeon
from tests.measuring import program
from tests.simulated_steps import STEPS_JOB, SimulatedSteps
from tests.simulation import Machine, simulate, space_of
from tuner._core.failures import Cause
from tuner._measure import local
from tuner._measure.interface import Request
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._measure.scenarios.model import with_workload
from tuner._space.narrow import narrow
from tuner._space.plan import LaunchPlan
from tuner._space.setting import Context
from tuner._space.spec import built_in_space
from tuner._study.observer import Observer

MODEL = """
class Model(nn.Sequential):
    def forward(self, x):
        time.sleep(float(os.environ.get("NAP", 0.12)))
        # As if one setting of the host's broke the kernels for one layout.
        is_broken = "OMP_WAIT_POLICY" in os.environ and not self[0].weight.is_contiguous()
        return super().forward(x) + is_broken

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


class Steps(Observer):
    def __init__(self):
        self.seen = []

    def step(self, description):
        self.seen.append(description)


def factory(target="infer"):
    return with_workload(Job("workload", sys.executable, os.getcwd(), target), f"{write('model.py', FACTORY)}:build")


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


def test_a_check_is_skipped_only_for_ranking_and_a_wrong_answer_fails_alone():
    changed = {"TUNE_CHANNELS_LAST": "true"}
    broken = LaunchPlan(env=changed | {"OMP_WAIT_POLICY": "passive"})
    with after_the_baseline(factory()) as measurer:
        wrong, right = measurer.measure_group([Request(broken, BASELINE), beside_the_baseline(1e-3, **changed)])
        assert wrong.failure.cause is Cause.ACCURACY and right.failure is None
        assert len(lines_of("starts")) == 4
        assert measurer.measure(Request(broken, BASELINE, cutoff=1e-3)).sample.fast_path.channels_last
        assert measurer.measure(Request(broken, BASELINE, whole=True)).failure.cause is Cause.ACCURACY


def test_a_fused_update_is_seen_in_a_trial_that_skips_the_check():
    request = beside_the_baseline(1e-3, TUNE_FUSED_OPTIMIZER="true")
    with after_the_baseline(factory("train")) as measurer:
        assert all(measurer.measure(request).sample.fast_path.fused_optimizer for _ in range(2))


@pytest.mark.quick
def test_of_equal_finalists_the_one_with_fewer_changes_goes_on():
    steps = Steps()
    simulated = Machine(lambda s: (0.8 if s["A"] else 1) * (0.995 if s["B"] else 1), noise=0)
    space = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0})
    result, _ = simulate(space, SimulatedSteps(simulated), 4, job=STEPS_JOB, observer=steps)
    assert result.plan.settings == {"A": 1, "B": 0} and not any("pays" in step for step in steps.seen)


@pytest.mark.quick
def test_a_group_is_as_large_as_memory_allows(monkeypatch):
    class Pairing:
        can_group = True
        measure = SimulatedSteps(Machine(lambda settings: 1), memory=100).measure
        measure_group = close = list

    sizes = []
    monkeypatch.setattr(type(scenario_of(STEPS_JOB)), "pairing", lambda *_: Pairing())
    for room in (500, 1000, 10_000):
        monkeypatch.setattr(local, "memory_for_trials", lambda hardware, room=room: room)
        with contextlib.closing(LocalMeasurer(STEPS_JOB, SimulatedSteps.HOST)) as measurer:
            measurer.measure(Request(BASELINE, BASELINE))
            sizes.append(measurer.group_size)
    assert sizes == [1, 2, 4]


@pytest.mark.quick
def test_a_guess_waits_for_the_trials_that_it_builds_on():
    def cost(settings):
        return (0.5 if settings["dtype"] == "bf16" else 1) * 0.99 ** (settings.get("instances_per_socket") or 0)

    def first_guesses(group_size):
        measurer = SimulatedSteps(Machine(cost, noise=0))
        measurer.group_size = group_size
        space = narrow(built_in_space("infer"), Context(amx_xeon(), EVERYTHING), {})
        return simulate(space, measurer, 14, job=STEPS_JOB)[1].trials()

    alone, grouped = first_guesses(1), first_guesses(4)
    assert [trial.settings for trial in grouped] == [trial.settings for trial in alone]
    assert {trial.group for trial in alone} == {1} and max(trial.group for trial in grouped) == 4


@pytest.mark.quick
def test_cold_processes_flatter_and_condemn_no_trial():
    simulated = Machine(lambda s: 0.8 if s["A"] == 1 else 1, noise=0.005, cold=2)
    space = space_of({"A": range(3), "B": range(3)}, {"A": 0, "B": 0})
    trials = simulate(space, SimulatedSteps(simulated), 9, job=STEPS_JOB)[1].trials()[1:]
    assert [each.speedup for each in trials] == pytest.approx(
        [1 / simulated.cost(t.settings) for t in trials], rel=0.05
    )


@pytest.mark.quick
def test_a_setting_whose_gain_the_search_has_shown_is_not_measured_again():
    steps = Steps()
    simulated = Machine(lambda s: (0.8 if s["A"] else 1) * (0.93 if s["B"] else 1), noise=0.002)
    space = space_of({"A": [0, 1], "B": [0, 1]}, {"A": 0, "B": 0})
    result, _ = simulate(space, SimulatedSteps(simulated), 4, job=STEPS_JOB, observer=steps)
    assert [step for step in steps.seen if "pays" in step] == ["checking that B pays"]
    assert {each.name: each.gain for each in result.effects} == pytest.approx({"A": 1.25, "B": 1.075}, rel=0.02)
