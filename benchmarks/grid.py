"""Replays a measured grid with 3% noise: how often the recommendation is within 5% of the optimum.

python -m benchmarks.grid openmp-grid.csv [SEEDS]
"""

import itertools
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

import optuna
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.peers import plain_search
from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of

DEFAULT = {"OMP_NUM_THREADS": 56, "OMP_PROC_BIND": "close", "OMP_PLACES": "cores", "OMP_SCHEDULE": "static"}
SAMPLERS = {"random": optuna.samplers.RandomSampler, "plain TPE": optuna.samplers.TPESampler}


def is_near_optimum(method, trials, table, seed):
    values = {name: sorted(set(column)) for name, column in zip(DEFAULT, zip(*table, strict=True), strict=True)}
    machine = Machine(lambda settings: table[tuple(settings[name] for name in DEFAULT)], seed)
    if method == "tune":
        chosen = simulate(space_of(values, DEFAULT), SimulatedMeasurer(machine), trials, seed)[0].plan.settings
    else:
        chosen = plain_search(machine, values, trials, SAMPLERS[method](seed=seed))
    return machine.cost(chosen) <= 1.05 * min(table.values())


if __name__ == "__main__":
    seeds = int(sys.argv[2]) if sys.argv[2:] else 20
    tasks = pd.read_csv(sys.argv[1]).groupby(["progname", "probsize"])
    tables = [rows.set_index(list(DEFAULT))["xtime"].to_dict() for _, rows in tasks]
    with threadpool_limits(1), ProcessPoolExecutor() as pool:
        for method, trials in [("tune", 50), ("tune", 25), ("plain TPE", 50), ("random", 50)]:
            cases = itertools.product([method], [trials], tables, range(seeds))
            hits = list(pool.map(is_near_optimum, *zip(*cases, strict=True)))
            by_task = " ".join(
                f"{statistics.mean(hits[start : start + seeds]):.0%}" for start in range(0, len(hits), seeds)
            )
            print(f"{method}, {trials} trials: {statistics.mean(hits):.1%} (by task: {by_task})", flush=True)
