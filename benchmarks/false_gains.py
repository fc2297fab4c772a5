"""Simulated: how often a gain is claimed when there is none, and found when there is one.

python -m benchmarks.false_gains [STUDIES]
"""

import sys
from concurrent.futures import ProcessPoolExecutor

import optuna
from threadpoolctl import threadpool_limits

from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of

KNOBS = {"A": ["a", "b", "c", "d"], "B": [1, 2, 4, 8, 16], "C": ["a", "b", "c"], "D": ["a", "b"], "E": [0, 1, 10, 100]}
BASELINE = {name: values[0] for name, values in KNOBS.items()}
TRIALS = 50


def one_study(gain, seed):
    """For tune and for plain Optuna: whether a gain is claimed, is the real one, and is stated truly."""

    def cost(settings):
        return 1 / gain if settings["A"] == "c" else 1

    result, _ = simulate(space_of(KNOBS, BASELINE), SimulatedMeasurer(Machine(cost, seed, drift=0.1)), TRIALS, seed)
    claimed = result.verdict == "faster"
    ours = (
        claimed,
        claimed and result.plan.settings["A"] == "c",
        result.speedup.low <= gain <= result.speedup.high,
        result.speedup.estimate,
    )

    machine = Machine(cost, seed, drift=0.1)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial(BASELINE)
    study.optimize(
        lambda trial: machine.run({name: trial.suggest_categorical(name, KNOBS[name]) for name in KNOBS}), TRIALS
    )
    stated = study.trials[0].value / study.best_value
    return ours, (stated > 1, study.best_params["A"] == "c", False, stated)


if __name__ == "__main__":
    studies = int(sys.argv[1]) if sys.argv[1:] else 200
    with threadpool_limits(1), ProcessPoolExecutor() as pool:
        for gain in (1.0, 1.15):
            outcomes = list(pool.map(one_study, [gain] * studies, range(studies)))
            for name, rows in zip(("tune", "plain Optuna"), zip(*outcomes, strict=True), strict=True):
                claimed, found, covered, stated = (sum(column) / studies for column in zip(*rows, strict=True))
                line = f"simulated, true gain {gain}x, {name}: claimed in {claimed:.1%}, mean stated gain {stated:.3f}x"
                print(
                    line
                    + (f", found in {found:.1%}" if gain > 1 else "")
                    + (f", covered in {covered:.1%}" if gain > 1 and name == "tune" else "")
                )
