"""A simulated measurer and clock: the real search, run against a cost function. The benchmarks use it too."""

import math
import random

import optuna

from tests.machines import EVERYTHING, machine
from tuner._core.failures import Failed
from tuner._host.host import Host
from tuner._measure.interface import Measurement, Sample
from tuner._measure.job import Job
from tuner._measure.pairing.sequential import Sequential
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


class Machine:
    """Each run takes a second, and has its own noise on top of a slow drift."""

    def __init__(self, cost, seed=0, noise=0.03, drift=0.0, stalls=0.0, cold=1.0):
        """A share `stalls` of the runs takes three times as long, and the first run of any settings `cold` times."""
        self.stalls, self.cold, self.warm = stalls, cold, set()
        self.cost, self.noise, self.drift, self.now = cost, noise, drift, 0.0
        self.random = random.Random(seed)
        self.phase = self.random.uniform(0, math.tau)

    def slowness(self):
        return 1 + self.drift * math.sin(self.phase + math.tau * self.now / 100)

    def run(self, settings):
        self.now += 1
        stall = 3 if self.stalls and self.random.random() < self.stalls else 1
        cold = 1 if key_of(settings) in self.warm else self.cold
        self.warm.add(key_of(settings))
        return self.cost(settings) * self.slowness() * stall * cold * math.exp(self.random.gauss(0, self.noise))


class SimulatedMeasurer:
    """Measures as an opaque command is measured, which is the noisier of the two ways."""

    slots = 1

    def __init__(self, machine, memory=lambda settings: 0):
        self.machine, self.memory = machine, memory
        self._sequential = Sequential(self._run_alone)

    def _run_alone(self, plan, request, reference):
        sample = Sample(self.machine.run(plan.settings), memory=self.memory(plan.settings), instance_cpus=[[0]])
        return Measurement(sample)

    def measure(self, request):
        try:
            return self._sequential.measure(request)
        except Failed as failed:
            return Measurement(failure=failed.failure)

    def close(self):
        pass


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
