"""Simulated: our sampler beside Optuna's and SMAC3, each inside the same study, on the same spaces and seeds.

The race, the ablation and the confirmation are the same for all, so only the choice of trials differs.

python -m benchmarks.samplers openmp-grid.csv [SEEDS [SAMPLER...]]
"""

import itertools
import logging
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import optuna
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks import large_machine
from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of
from tuner._study.sampling.parameters import Parameters

TRIALS = 50
DEFAULT = {"OMP_NUM_THREADS": 56, "OMP_PROC_BIND": "close", "OMP_PLACES": "cores", "OMP_SCHEDULE": "static"}


class Smac(optuna.samplers.RandomSampler):
    """SMAC3's random forest, told every finished trial. It sees each list as categories or as ordered values."""

    def __init__(self, space, seed, folder):
        from ConfigSpace import Categorical, ConfigurationSpace
        from smac import HyperparameterOptimizationFacade as Facade
        from smac import Scenario

        super().__init__(seed)
        logging.getLogger("smac").setLevel(logging.ERROR)
        self.parameters, self.told = Parameters(space), set()
        self.listed = {}
        self.space = ConfigurationSpace(seed=seed)
        for axis in space.searched:
            values = [self.parameters.drawn({axis.name: value})[axis.name] for value in axis.values]
            self.listed[axis.name] = sorted(values) if axis.numbers and None not in axis.values else values
            self.space.add(Categorical(axis.name, self.listed[axis.name], ordered=bool(axis.numbers)))
        scenario = Scenario(self.space, output_directory=Path(folder), deterministic=True, n_trials=10**6, seed=seed)
        design = Facade.get_initial_design(scenario, n_configs=10)
        selector = Facade.get_config_selector(scenario, retrain_after=1)
        search = Facade.get_acquisition_maximizer(scenario, challengers=500, local_search_iterations=3)
        self.smac = Facade(
            scenario,
            lambda config, seed: 0,
            initial_design=design,
            config_selector=selector,
            acquisition_maximizer=search,
            logging_level=False,
        )

    def sample_relative(self, study, trial, search_space):
        from ConfigSpace import Configuration
        from smac.runhistory import TrialInfo, TrialValue

        for done in study.get_trials(deepcopy=False):
            if done.value and done.number not in self.told:
                self.told.add(done.number)
                values = {name: nearest(listed, done.params[name]) for name, listed in self.listed.items()}
                self.smac.tell(TrialInfo(Configuration(self.space, values), seed=0), TrialValue(done.value), save=False)
        return {name: nearest(self.listed[name], value) for name, value in self.smac.ask().config.items()}


def nearest(listed, value):
    return listed[listed.index(value)] if value in listed else min(listed, key=lambda each: abs(each - value))


def recommended(sampler, space, cost, seed):
    with tempfile.TemporaryDirectory() as folder:
        chosen = Smac(space, seed, folder) if sampler == "smac" else sampler
        return simulate(space, SimulatedMeasurer(Machine(cost, seed)), TRIALS, seed, sampler=chosen)[0].plan.settings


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
    with threadpool_limits(1), ProcessPoolExecutor() as pool:
        for sampler in sys.argv[3:] or ("tune", "tpe", "gp", "smac", "random"):
            began = time.monotonic()
            grid = list(pool.map(on_the_grid, *zip(*itertools.product([sampler], tables, seeds), strict=True)))
            large = list(pool.map(on_the_large_machine, [sampler] * len(seeds), seeds))
            near = statistics.mean(share >= 1 / 1.05 for share in grid)
            print(
                f"simulated, {sampler}: grid within 5% in {near:.1%} of {len(grid)}; large machine median "
                f"{statistics.median(large):.1%}, mean {statistics.mean(large):.1%}, worst {min(large):.1%}; "
                f"{time.monotonic() - began:.0f} s",
                flush=True,
            )
