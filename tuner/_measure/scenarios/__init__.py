"""Every scenario. Each module names its class `SCENARIO`."""

from importlib import import_module

from tuner._core.errors import UPGRADE, InputError
from tuner._measure.job import Job
from tuner._measure.scenario import Scenario

# The first that takes the options gets them.
_MODULES = ("server", "generation", "model", "script", "command")

SCENARIOS: list[type[Scenario]] = [import_module(f"{__name__}.{name}").SCENARIO for name in _MODULES]


def scenario_of(job: Job) -> Scenario:
    for scenario in SCENARIOS:
        if job.mode in scenario.modes:
            return scenario(job)
    raise InputError(f"this tune cannot run work of the kind {job.mode!r}.\n{UPGRADE}")
