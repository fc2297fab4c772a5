"""How long one launch may take."""

import math
import time

from tuner._measure.interface import Request
from tuner._measure.job import Job

_LEAST_SECONDS, _COMPILE_SECONDS, _BASELINE_MULTIPLE = 120, 1800, 10
# A script that never steps must not run its ten hours.
_FIRST_STEPS_SECONDS = 1200


def deadline_for(job: Job, request: Request, baseline_seconds: float | None) -> float:
    """Without --trial-timeout a baseline command may take any time, and the others a multiple of its time."""
    limit = job.trial_timeout or (_FIRST_STEPS_SECONDS if job.has_steps else math.inf)
    if job.trial_timeout is None and baseline_seconds is not None:
        compiles = "compile" in (request.plan.env.get("TUNE_BACKEND"), request.reference.env.get("TUNE_BACKEND"))
        limit = (_COMPILE_SECONDS if compiles else _LEAST_SECONDS) + _BASELINE_MULTIPLE * baseline_seconds
        limit *= 1 + request.least_steps / 20
    return time.monotonic() + min(limit, math.inf if request.time_limit is None else request.time_limit)
