"""Scaling out: two real Dask workers against one, and 32 simulated ones.

python -m benchmarks.cluster
"""

import contextlib
import random
import statistics
import sys
import tempfile
import time

from benchmarks.large_machine import SPACE, cost, optimum
from tests.dask_cluster import cluster
from tests.helpers import CPUS, METRIC, stored_trials, tune, write
from tests.simulation import Machine, SimulatedMeasurer, simulate
from tuner._measure.interface import Measurement, Sample
from tuner._storage.database import Database
from tuner._storage.store import Store

WORK = [sys.executable, "-S", "-c", "sum(range(15_000_000)); print('cost: 1')", "{knob}"]
SEEDS = 4


class Workers(SimulatedMeasurer):
    """A simulated measurement that lasts long enough for all the workers to be busy at once."""

    def __init__(self, machine, slots):
        super().__init__(machine)
        self.slots = slots

    def measure(self, request):
        time.sleep(random.uniform(0.02, 0.04) if self.slots > 1 else 0)
        return Measurement(
            Sample(self.machine.run(request.plan.settings)), Sample(self.machine.run(request.reference.settings))
        )


def span(trials):
    return (max(trial.datetime_complete for trial in trials) - trials[0].datetime_start).total_seconds()


with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    write("space.toml", f"[args]\nknob = {list(range(40))}")
    seconds = {}
    for count in (1, 2):
        with cluster([[cpu] for cpu in CPUS[:count]], folder) as (address, _):
            tune(
                "--scheduler", address, "--study", count, "--space", "space.toml", "--trials", 40, *METRIC, "--", *WORK
            )
        seconds[count] = span(stored_trials(str(count)))
    print(
        f"40 trials: one worker {seconds[1]:.1f} s, two {seconds[2]:.1f} s, {seconds[1] / seconds[2]:.2f}x", flush=True
    )

    for slots, trials in ((1, 50), (32, 50), (32, 100)):
        shares, costs = [], []
        for seed in range(SEEDS):
            store = Store.open(Database("sqlite:///studies/tune.db", create=True), f"{slots}-{trials}-{seed}")
            result, _ = simulate(SPACE, Workers(Machine(cost, seed), slots), trials, seed, store=store)
            shares.append(optimum() / cost(result.plan.settings))
            costs.append(span(store.study.trials) / trials)
        print(
            f"simulated, {slots} worker(s), {trials} trials: {statistics.mean(shares):.0%} "
            f"of the optimum, {max(costs):.3f} s a trial",
            flush=True,
        )
