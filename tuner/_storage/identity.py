"""What must be the same for a study to be resumed."""

import contextlib
import hashlib
from pathlib import Path

from tuner._measure.host import Host
from tuner._measure.job import Job
from tuner._results.result import Limits
from tuner._space.space import Space
from tuner._space.values import describe, render


def identity_of(job: Job, host: Host, space: Space, limits: Limits) -> dict[str, str]:
    own = {name: value for name, value in job.inherited.items() if name not in space.axes}
    return {
        **host.identity(),
        "workload": job.describe(),
        **_script_digests(job),
        "objective": job.objective,
        "tolerance": render(job.tolerance),
        "data-parallel": render(job.data_parallel),
        "p99 limit": render(limits.p99),
        "memory limit": render(limits.memory),
        "baseline": describe(dict(sorted(space.baseline.items()))),
        "inherited variables": describe(own) or "none",
        **{f"space {name}": ",".join(sorted(map(render, axis.values))) for name, axis in space.axes.items()},
    }


def _script_digests(job: Job) -> dict[str, str]:
    """The factory, or the command's program and scripts. Other arguments may be files that it writes."""
    scripts = [word for word in job.command[1:] if word.endswith((".py", ".sh"))]
    digests = {}
    for name in [job.file] if job.file else [*job.command[:1], *scripts]:
        with contextlib.suppress(OSError), Path(job.folder, name).open("rb") as file:
            digests[f"contents of {Path(name).name}"] = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    return digests
