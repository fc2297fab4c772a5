"""Simulated runners and a simulated clock, under the real loop and the real search. The benchmarks use it too."""

import math
import random

import optuna

from tests.machines import EVERYTHING, machine
from tuner._core.failures import Failed
from tuner._host.host import Host
from tuner._measure.interface import Measurement, Sample
from tuner._measure.job import Job
from tuner._measure.pairing.loop import Loop
from tuner._measure.pairing.runner import Runner, Work
from tuner._measure.pairing.stopping_rule import TURN_SECONDS, UNSLICED_SECONDS, Round
from tuner._results.result import Limits
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.space import key_of
from tuner._space.spec import Entry, SpaceSpec
from tuner._storage.store import Store
from tuner._study.experiment import Experiment
from tuner._study.observer import Observer
from tuner._study.phases import run_study

optuna.logging.set_verbosity(optuna.logging.ERROR)
JOB = Job("wall", "python", "/", command=("simulated",))
STEPS_JOB = Job("workload", "python", "/", "infer", "mlp", "mlp")
STEP_SECONDS = 0.02


class Machine:
    """Each run takes a second, and has its own noise on top of a slow drift."""

    def __init__(self, cost, seed=0, noise=0.03, drift=0.0, stalls=0.0, cold=1.0):
        """A share `stalls` of the runs takes three times as long, and the first run of any settings `cold` times."""
        self.stalls, self.cold, self.warm, self.launches = stalls, cold, set(), 0
        self.cost, self.noise, self.drift, self.now = cost, noise, drift, 0.0
        self.random = random.Random(seed)
        self.phase = self.random.uniform(0, math.tau)

    def slowness(self):
        return 1 + self.drift * math.sin(self.phase + math.tau * self.now / 100)

    def run(self, settings):
        self.now += 1
        self.launches += 1
        stall = 3 if self.stalls and self.random.random() < self.stalls else 1
        cold = 1 if key_of(settings) in self.warm else self.cold
        self.warm.add(key_of(settings))
        return self.cost(settings) * self.slowness() * stall * cold * math.exp(self.random.gauss(0, self.noise))


class WholeRun(Runner):
    cost = None

    def __init__(self, work, role):
        self.work, self.plan, self.request = work, role.plan, role.requests[0]

    def turn(self, pace):
        self.cost = self.work.run(self.plan, self.request)
        yield

    def close(self):
        pass


class Stepping(WholeRun):
    """A process keeps the speed that it starts with: its own noise, a stall, a cold cache. Each turn adds more."""

    can_be_kept = False

    def warm(self):
        self.own = STEP_SECONDS * self.work.run(self.plan, self.request) / self.work.machine.slowness()
        self.can_be_kept, self.turns = self.work.keeps_reference, []

    def renew(self, requests):
        self.turns = []

    def turn(self, pace):
        simulated = self.work.machine
        step = self.own * simulated.slowness() * math.exp(simulated.random.gauss(0, simulated.noise))
        self.turns.append((math.ceil(pace / step), step))
        simulated.now += math.prod(self.turns[-1])
        self.cost = self.mean_step(len(self.turns))
        yield

    def mean_step(self, rounds):
        return sum(map(math.prod, self.turns[:rounds])) / sum(steps for steps, _ in self.turns[:rounds])


class SimulatedMeasurer(Work):
    """Measures as an opaque command is measured, which is the noisier of the two ways."""

    slots = 1

    def __init__(self, machine, memory=lambda settings: 0):
        self.machine, self.memory, self.loop = machine, memory, Loop(self, math.inf, lambda: machine.now)

    def run(self, plan, request):
        return self.machine.run(plan.settings)

    def sample(self, runner, cost):
        return Sample(cost, memory=self.memory(runner.plan.settings), instance_cpus=[[0]])

    def open(self, role):
        return WholeRun(self, role)

    def measurement(self, trial, reference, request):
        return Measurement(self.sample(trial, trial.cost), self.sample(reference, reference.cost))

    def measure(self, request):
        try:
            return self.loop.measure(request)
        except Failed as failed:
            return Measurement(failure=failed.failure)


class SimulatedSteps(SimulatedMeasurer):
    """Measures as a built-in model is measured: in groups, in short turns beside a reference that is kept."""

    has_groups = keeps_reference = True
    group_size = 4

    def takes_turns(self, request):
        return True

    def open(self, role):
        return Stepping(self, role)

    def pace(self, runners, request):
        return TURN_SECONDS if request.sliced else UNSLICED_SECONDS

    def round(self, trial, reference, pace):
        turns = trial.turns[-1], reference.turns[-1]
        steps = sum(steps for steps, _ in trial.turns)
        return Round(math.log(turns[0][1] / turns[1][1]), sum(map(math.prod, turns)), steps)

    def measurement(self, trial, reference, request):
        return Measurement(*(self.sample(each, each.mean_step(len(trial.turns))) for each in (trial, reference)))

    def measure_group(self, requests):
        outcomes = self.loop.measure_group(requests)
        return [Measurement(failure=each.failure) if isinstance(each, Failed) else each for each in outcomes]


def space_of(variables, baseline=None):
    spec = SpaceSpec({name: Entry("env", tuple(values)) for name, values in variables.items()}, baseline or {})
    return narrow(spec, Context(machine([[128]]), EVERYTHING, JOB.command), {})


def simulate(
    space, measurer, trials, seed=0, limits=None, timeout=math.inf, store=None, job=JOB, sampler="tune", observer=None
):
    store = store or Store(optuna.storages.InMemoryStorage(), "simulated", None)
    store.begin(job, {}, 0)
    experiment = Experiment(
        job, measurer, limits or Limits(), observer or Observer(), timeout, clock=lambda: measurer.machine.now
    )
    host = Host("simulated", space.context.hardware, space.context.software)
    return run_study(experiment, space, store, host, total=trials, seed=seed, sampler=sampler), store
