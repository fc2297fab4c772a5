"""Simulated: how often a gain is claimed when there is none, and found when there is one, on each kind of bad machine.

python -m benchmarks.false_gains steps|runs [STUDIES [TRIALS]]
"""

import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from threadpoolctl import threadpool_limits

from tests.simulation import JOB, STEPS_JOB, Machine, SimulatedMeasurer, SimulatedSteps, simulate, space_of

KNOBS = {"A": ["a", "b", "c", "d"], "B": [1, 2, 4, 8, 16], "C": ["a", "b", "c"], "D": ["a", "b"], "E": [0, 1, 10, 100]}
BASELINE = {name: values[0] for name, values in KNOBS.items()}
MACHINES = {
    "3% noise": {},
    "and 10% drift": {"drift": 0.1},
    "and 5% stalls": {"drift": 0.1, "stalls": 0.05},
    "and cold caches": {"drift": 0.1, "stalls": 0.05, "cold": 2},
}


def one_study(of_steps, faults, gain, trials, seed):
    machine = Machine(lambda settings: 1 / gain if settings["A"] == "c" else 1, seed, **faults)
    measurer, job = (SimulatedSteps(machine), STEPS_JOB) if of_steps else (SimulatedMeasurer(machine), JOB)
    result, _ = simulate(space_of(KNOBS, BASELINE), measurer, trials, seed, job=job)
    is_right = result.verdict == "faster" and (gain == 1 or result.plan.settings["A"] == "c")
    stated, settings = result.candidate_speedup or result.speedup, result.candidate or result.plan.settings
    return is_right, stated.low <= 1 / machine.cost(settings) <= stated.high, not result.conclusive


if __name__ == "__main__":
    of_steps = {"steps": True, "runs": False}[sys.argv[1]]
    studies, trials = (*map(int, sys.argv[2:]), *(200, 20)[len(sys.argv) - 2 :])
    with threadpool_limits(1), ProcessPoolExecutor() as pool:
        for name, faults in MACHINES.items():
            for gain in (1.0, 1.1, 1.3):
                outcomes = pool.map(partial(one_study, of_steps, faults, gain, trials), range(studies))
                claimed, covered, undecided = map(statistics.mean, zip(*outcomes, strict=True))
                line = (
                    f"simulated, {name}, true gain {gain}x: claimed in {claimed:.1%}, inconclusive in {undecided:.1%}"
                )
                print(line + f", covered in {covered:.1%}" * (gain > 1), flush=True)
