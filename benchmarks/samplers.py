"""Simulated: our sampler beside Optuna's, each inside the same study, on the same spaces and seeds.

The choice among the trials and the confirmation are the same for all, so only the trials differ.

python -m benchmarks.samplers openmp-grid.csv [SEEDS]
"""

import itertools
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks import large_machine
from benchmarks.tables import store
from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of

TRIALS = 50
DEFAULT = {"OMP_NUM_THREADS": 56, "OMP_PROC_BIND": "close", "OMP_PLACES": "cores", "OMP_SCHEDULE": "static"}


def recommended(sampler, space, cost, seed):
    return simulate(space, SimulatedMeasurer(Machine(cost, seed)), TRIALS, seed, sampler=sampler)[0].plan.settings


def on_the_grid(sampler, table, seed):
    def cost(settings):
        return table[tuple(settings[name] for name in DEFAULT)]

    values = {name: sorted(set(column)) for name, column in zip(DEFAULT, zip(*table, strict=True), strict=True)}
    return min(table.values()) / cost(recommended(sampler, space_of(values, DEFAULT), cost, seed))


def on_the_large_machine(sampler, seed):
    return large_machine.optimum() / large_machine.cost(
        recommended(sampler, large_machine.SPACE, large_machine.cost, seed)
    )


if __name__ == "__main__":
    seeds = range(int(sys.argv[2]) if sys.argv[2:] else 20)
    tasks = pd.read_csv(sys.argv[1]).groupby(["progname", "probsize"])
    tables = [rows.set_index(list(DEFAULT))["xtime"].to_dict() for _, rows in tasks]
    rows = []
    with threadpool_limits(1), ProcessPoolExecutor() as pool:
        for sampler in ("tune", "tpe", "gp", "random"):
            grid = list(pool.map(on_the_grid, *zip(*itertools.product([sampler], tables, seeds), strict=True)))
            large = list(pool.map(on_the_large_machine, [sampler] * len(seeds), seeds))
            near = statistics.mean(share >= 1 / 1.05 for share in grid)
            rows.append([f"`{sampler}`", *(f"{each:.1%}" for each in (near, statistics.median(large), min(large)))])
    header = ["Sampler", "Grid: within 5% of the optimum", "Xeon: median share of the optimum", "Xeon: worst"]
    store("samplers", f"Simulated, with the same {len(seeds)} seeds for each sampler and task.", header, rows)
