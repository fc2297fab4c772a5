"""Where a job's int8 models are kept between screening, the trials and the export."""

import hashlib
from pathlib import Path

from tuner._measure.job import Job
from tuner._runtime.base.agreement import GROSS_ERROR, is_judged_otherwise
from tuner._runtime.base.folders import cache_folder
from tuner._runtime.options import INT8_MODELS
from tuner._space.plan import LaunchPlan
from tuner._worker.facts import FastPath


def folder_of(job: Job) -> Path:
    stored = job.for_storing()
    identity = repr((stored.folder, list(stored.command), stored.name, stored.file, stored.data))
    return Path(cache_folder(), "int8", hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()[:16])


def variables_for(job: Job, plan: LaunchPlan) -> dict[str, str]:
    """A plan from an export has its own. With a tolerance, the user has said how int8 is judged."""
    is_wanted = plan.env.get("TUNE_DTYPE") == "int8" and INT8_MODELS not in plan.env and job.tolerance is None
    return {INT8_MODELS: str(folder_of(job))} if is_wanted else {}


def allowed_error(asked: float | None, fast_path: FastPath | None) -> float | None:
    """For a whole program's answers against the baseline's."""
    return GROSS_ERROR if fast_path and is_judged_otherwise(fast_path.agreement, fast_path.is_widened) else asked
