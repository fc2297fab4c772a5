"""Simulated: how well a study chooses what to export, and with how many launches.

python -m benchmarks.choosing                    writes the table
python -m benchmarks.choosing STUDIES CASE...    prints some cases

FIRST_SEED in the environment gives other seeds.
"""

import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks import large_machine
from benchmarks.samplers import DEFAULT
from benchmarks.tables import store
from tests.simulation import (
    JOB,
    SCRIPT_JOB,
    STEPS_JOB,
    Machine,
    SimulatedJob,
    SimulatedMeasurer,
    SimulatedSteps,
    simulate,
    space_of,
)

FIRST_SEED = int(os.environ.get("FIRST_SEED", 0))
KNOBS = {"A": ["a", "b", "c", "d"], "B": [1, 2, 4, 8, 16], "C": ["a", "b", "c"], "D": ["a", "b"], "E": [0, 1, 10, 100]}
BASELINE = {name: values[0] for name, values in KNOBS.items()}
BAD = {"drift": 0.1, "stalls": 0.05, "cold": 2}


def study(space, cost, trials, seed, *, of_steps=False, **faults):
    machine = Machine(cost, seed, **faults)
    measurer, job = (SimulatedSteps(machine), STEPS_JOB) if of_steps else (SimulatedMeasurer(machine), JOB)
    return simulate(space, measurer, trials, seed, job=job)[0], machine.launches


def on_knobs(large, small, seed, **options):
    """One value of A gains `large`, one of D gains `small`, and the other three knobs do nothing."""

    def cost(settings):
        return 1 / (large if settings["A"] == "c" else 1) / (small if settings["D"] == "b" else 1)

    space = space_of(KNOBS, BASELINE)
    result, launches = study(space, cost, 20, seed, **options)
    exported, stated = space.changes(result.plan.settings), result.candidate_speedup or result.speedup
    figures = {"claimed": result.verdict == "faster", "launches": launches}
    if large > 1:
        useful = {"A": "c", **({"D": "b"} if small > 1 else {})}
        figures["claimed"] &= exported.get("A") == "c"
        figures["covered"] = stated.low <= 1 / cost(result.candidate or result.plan.settings) <= stated.high
        figures["idle exported"] = bool(exported.items() - useful.items())
    return figures | ({"small one stays": exported.get("D") == "b"} if small > 1 else {})


def on_a_job(first_steps, the_rest, seed):
    """One value of A gains so much in each part of a job of 40 s, and takes 5 s to prepare. D does nothing."""

    def seconds(plain, gain):
        return lambda settings: plain / (gain if settings["A"] == "c" else 1)

    epoch = [(100, seconds(0.1, first_steps)), (1, seconds(2, the_rest))]
    phases = [*epoch, *epoch, (160, seconds(0.1, the_rest))]
    machine = Machine(lambda settings: 1, seed, drift=0.1, stalls=0.02)
    measurer = SimulatedJob(machine, phases, lambda settings: 8 if settings["A"] == "c" else 3)
    space = space_of({name: KNOBS[name] for name in "AD"}, {name: BASELINE[name] for name in "AD"})
    result, _ = simulate(space, measurer, 8, seed, job=SCRIPT_JOB)
    figures = {"claimed": result.verdict == "faster", "launches": machine.launches}
    if stated := result.candidate_speedup:
        figures["covered"] = (
            stated.low <= measurer.gain(result.candidate or result.plan.settings, space.baseline) <= stated.high
        )
    return figures


def on_the_large_machine(seed):
    result, launches = study(large_machine.SPACE, large_machine.cost, 50, seed)
    return {"share": large_machine.optimum() / large_machine.cost(result.plan.settings), "launches": launches}


@cache
def grids():
    tasks = pd.read_csv(os.path.join(os.environ["TUNE_TEST_DATA"], "openmp-grid.csv")).groupby(["progname", "probsize"])
    return [rows.set_index(list(DEFAULT))["xtime"].to_dict() for _, rows in tasks]


def on_a_grid(seed):
    table = grids()[seed % len(grids())]

    def cost(settings):
        return table[tuple(settings[name] for name in DEFAULT)]

    values = {name: sorted(set(column)) for name, column in zip(DEFAULT, zip(*table, strict=True), strict=True)}
    result, launches = study(space_of(values, DEFAULT), cost, 50, seed)
    return {"within 5%": cost(result.plan.settings) <= 1.05 * min(table.values()), "launches": launches}


CASES = {
    "none": partial(on_knobs, 1, 1, **BAD),
    "1.10x": partial(on_knobs, 1.1, 1),
    "1.10x-bad": partial(on_knobs, 1.1, 1, **BAD),
    "4%": partial(on_knobs, 1.3, 1.04),
    "4%-bad": partial(on_knobs, 1.3, 1.04, **BAD),
    "4%-steps": partial(on_knobs, 1.3, 1.04, of_steps=True),
    "1.10x-steps-bad": partial(on_knobs, 1.1, 1, of_steps=True, **BAD),
    "job": partial(on_a_job, 1.5, 1.15),
    "job-none": partial(on_a_job, 1.15, 0.885),
    "large": on_the_large_machine,
    "grids": on_a_grid,
}


def summary(name, values):
    if name == "share":
        return f"median {statistics.median(values):.1%} and worst {min(values):.1%}"
    return f"{statistics.fmean(values):.0f}" if name == "launches" else f"{statistics.fmean(values):.1%}"


TABLE = {
    "none": "Whole runs on a bad machine, none",
    "1.10x": "Whole runs, 1.10x",
    "1.10x-bad": "Whole runs on a bad machine, 1.10x",
    "1.10x-steps-bad": "Steps on a bad machine, 1.10x",
    "4%": "Whole runs, 1.30x and 4%",
    "4%-bad": "Whole runs on a bad machine, 1.30x and 4%",
    "4%-steps": "Steps, 1.30x and 4%",
    "job": "A job with phases, 1.30x",
    "job-none": "A job whose first steps gain 1.15x, none",
}
COLUMNS = {
    "claimed": "The gain is claimed",
    "covered": "Its interval holds the truth",
    "small one stays": "The 4% setting stays",
    "idle exported": "An idle setting is exported",
    "launches": "Launches",
}

if __name__ == "__main__":
    studies, cases, table = int(sys.argv[1]) if sys.argv[1:] else 200, sys.argv[2:], []
    with threadpool_limits(1), ProcessPoolExecutor() as pool:
        for case in cases or TABLE:
            rows = list(pool.map(CASES[case], range(FIRST_SEED, FIRST_SEED + studies)))
            figures = {name: summary(name, [row[name] for row in rows if name in row]) for name in set().union(*rows)}
            print(f"simulated, {case}: {figures}", flush=True)
            table.append([TABLE.get(case, case), *(figures.get(name, "") for name in COLUMNS)])
    if not cases:
        header = ["Work, and true gains", *COLUMNS.values()]
        store("choosing", f"Simulated, with {studies} studies in each row.", header, table)
