"""Simulated runners and a simulated clock, under the real loop and the real search. The benchmarks use it too."""

import itertools
import math
import operator
import random

import optuna

from tests.machines import EVERYTHING, machine
from tuner._core.failures import Failed
from tuner._host.host import Host
from tuner._measure.interface import Counting, Length, Measurement, Sample, Stop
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
from tuner._study.budget import Budget
from tuner._study.experiment import Experiment
from tuner._study.observer import Observer
from tuner._study.phases import run_study
from tuner._worker.facts import FastPath

optuna.logging.set_verbosity(optuna.logging.ERROR)
JOB = Job("wall", "python", "/", command=("simulated",))
STEPS_JOB = Job("workload", "python", "/", "infer", "mlp", "mlp")
SCRIPT_JOB = Job("steps", "python", "/", command=("script",))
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

    has_groups = keeps_reference = checks_its_own_answers = True
    group_size = 4

    def takes_turns(self, request):
        return True

    def open(self, role):
        return Stepping(self, role)

    def pace(self, runners, request):
        return UNSLICED_SECONDS if request.whole else TURN_SECONDS

    def round(self, trial, reference, pace):
        turns = trial.turns[-1], reference.turns[-1]
        steps = sum(steps for steps, _ in trial.turns)
        return Round(math.log(turns[0][1] / turns[1][1]), sum(map(math.prod, turns)), steps)

    def measurement(self, trial, reference, request):
        return Measurement(*(self.sample(each, each.mean_step(len(trial.turns))) for each in (trial, reference)))

    def measure_group(self, requests):
        outcomes = self.loop.measure_group(requests)
        return [Measurement(failure=each.failure) if isinstance(each, Failed) else each for each in outcomes]


class SimulatedJob(SimulatedMeasurer):
    """Measures as a script is measured: a trial sees the first phase of its job, and a claim runs the phases in order.

    Each phase is a count of steps and a function from settings to the seconds of one. `start` gives the seconds before
    them, with any preparing.
    """

    def __init__(self, machine, phases, start=lambda settings: 3):
        super().__init__(machine)
        self.phases, self.start = phases, start

    def steps(self, settings):
        return [seconds(settings) for count, seconds in self.phases for _ in range(count)]

    def gain(self, settings, baseline):
        return sum(self.steps(baseline)) / sum(self.steps(settings))

    def measure(self, request):
        sides = [plan.settings for plan in (request.plan, request.reference)]
        steps, count = list(map(self.steps, sides)), min(10, self.phases[0][0])
        if request.whole and request.stop_at is None:
            left = request.allowance - sum(map(self.start, sides))
            count = max(1, sum(each < left for each in itertools.accumulate(map(operator.add, *steps))))
        elif request.whole:
            count = int(min(request.stop_at, len(steps[0])))
        # The sides take turns, so the drift is the same for both.
        slowness = self.machine.slowness()
        samples = [self.timed(each, own, count, slowness, request) for each, own in zip(sides, steps, strict=True)]
        return Measurement(*samples)

    def timed(self, settings, steps, count, slowness, request):
        luck = self.machine.run(settings) / self.machine.slowness()
        work, start = sum(steps[:count]) * luck * slowness, self.start(settings)
        self.machine.now += start + work
        watched = self.steps((request.baseline or request.reference).settings)
        length = Length(3 + sum(watched), sum(watched), len(watched)) if sum(watched) < 45 else None
        stop = Stop(count, count) if count < len(steps) else None
        counting = Counting("one step", True, None, length, *((work, stop) if request.whole else ()))
        prepared = FastPath("eager", "fp32", False, False, False, None, 1, None, start - 3, start - 3, 0, None)
        return Sample(work / count, count / work, start_seconds=start, counting=counting, fast_path=prepared)


def space_of(variables, baseline=None):
    spec = SpaceSpec({name: Entry("env", tuple(values)) for name, values in variables.items()}, baseline or {})
    return narrow(spec, Context(machine([[128]]), EVERYTHING, JOB.command), {})


def simulate(
    space, measurer, trials, seed=0, limits=None, timeout=math.inf, store=None, job=JOB, sampler="tune", observer=None
):
    store = store or Store(optuna.storages.InMemoryStorage(), "simulated", None)
    store.begin(job, {}, 0)
    budget = Budget(timeout, lambda: measurer.machine.now)
    experiment = Experiment(job, measurer, limits or Limits(), observer or Observer(), budget)
    host = Host("simulated", space.context.hardware, space.context.software)
    return run_study(experiment, space, store, host, total=trials, seed=seed, sampler=sampler), store
