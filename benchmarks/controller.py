"""What the controller costs: during a real measurement, and for each trial of a long simulated study on SQLite.

python -m benchmarks.controller
"""

import contextlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.large_machine import SPACE, cost
from tests.helpers import TUNE, write
from tests.simulation import Machine, SimulatedMeasurer, simulate
from tuner._measure.interface import Request
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.pairing import together
from tuner._measure.scenarios import scenario_of
from tuner._report.dashboard import publish
from tuner._space.plan import LaunchPlan
from tuner._storage.database import Database
from tuner._storage.store import Store


def seconds_of(command):
    began = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def share_during_turns():
    """mlp has the shortest steps, and so the most to report."""
    take_turns, shares = together.take_turns, []

    def timed(*arguments):
        cpu, wall = time.process_time(), time.monotonic()
        is_done = take_turns(*arguments)
        shares.append((time.process_time() - cpu) / (time.monotonic() - wall))
        return is_done

    together.take_turns = timed
    job, plan = Job("workload", sys.executable, "/", "infer", "mlp", "mlp"), LaunchPlan(env={"TUNE_BATCH_SIZE": "32"})
    with contextlib.closing(LocalMeasurer(job, scenario_of(job).survey())) as measurer:
        for _ in range(2):
            measurer.measure(Request(plan, plan))
    return statistics.mean(shares)


with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    print(f"CPU during a measurement: {share_during_turns():.2%}")
    store = Store.open(Database("sqlite:///studies/tune.db", create=True), "long")
    result, _ = simulate(SPACE, SimulatedMeasurer(Machine(cost)), 500, store=store)
    publish(store, result, store.trials(), Path(write("best.env", "")))
    starts = [trial.datetime_start for trial in store.study.trials]
    print(f"a trial, over the last 100 of 500 simulated: {(starts[-1] - starts[-101]).total_seconds() / 100:.3f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB")
    print(f"tune report on 500 trials: {seconds_of([*TUNE, 'report']):.1f} s")
    write("one.env", "TUNE_PINNED=true\nOMP_NUM_THREADS=1")
    print(
        "tune run adds: "
        f"{statistics.median(seconds_of([*TUNE, 'run', 'one.env', '--', 'true']) for _ in range(10)):.3f} s"
    )
