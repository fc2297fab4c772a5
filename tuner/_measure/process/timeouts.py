"""How long one launch may take."""

import math
import time

from tuner._measure.interface import Request
from tuner._measure.scenario import Scenario

# Beyond the baseline's time, a launch may take this long to import and to prepare its model.
_SPARE_SECONDS = 120
# Compiling or converting a large model takes many minutes.
_COMPILE_SECONDS = 1800
# Settings this much slower than the baseline are not worth waiting for.
_BASELINE_MULTIPLE = 10
# About how many steps a launch makes when no more are asked for.
_USUAL_STEPS = 20


def deadline_for(scenario: Scenario, request: Request, baseline_seconds: float | None, group: int = 1) -> float:
    """The trials of a group wait for each other, so each may take the time of all."""
    limit = scenario.job.trial_timeout or scenario.baseline_timeout
    if scenario.job.trial_timeout is None and baseline_seconds is not None:
        compiles = any(plan.backend.compiles or plan.backend.own_runtime for plan in (request.plan, request.reference))
        limit = (_COMPILE_SECONDS if compiles else _SPARE_SECONDS) + _BASELINE_MULTIPLE * baseline_seconds
        limit *= 1 + request.least_steps / _USUAL_STEPS
    return time.monotonic() + min(group * limit, math.inf if request.time_limit is None else request.time_limit)
