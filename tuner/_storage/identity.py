"""What must be the same for a study to be resumed."""

import contextlib
import hashlib
from pathlib import Path

from tuner._core.secrets import doubtful_secrets_in, unproven_values_in
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.scenario import Scenario
from tuner._measure.scenarios import scenario_of
from tuner._results.result import Limits
from tuner._space.space import Space
from tuner._space.values import describe, render

MASKED_VALUES = "digest of the masked values"
_UNPROVEN_VALUES = "digest of the other masked values"


def identity_of(job: Job, host: Host, space: Space, limits: Limits) -> dict[str, str]:
    scenario = scenario_of(job)
    own = {name: value for name, value in job.inherited.items() if name not in space.axes}
    return {
        **host.identity(),
        "workload": scenario.describe(),
        **_digests(scenario),
        **_digest(MASKED_VALUES, doubtful_secrets_in(job.command)),
        **of_unproven_values(job),
        "objective": job.objective,
        "tolerance": render(job.tolerance),
        **({"job length": render(job.job_length)} if job.job_length else {}),
        "data-parallel": render(job.data_parallel),
        "p99 limit": render(limits.p99),
        "memory limit": render(limits.memory),
        **({"first token limit": render(limits.first_token)} if limits.first_token else {}),
        "baseline": describe(dict(sorted(space.baseline.items()))),
        "inherited variables": describe(own) or "none",
        **{f"space {name}": ",".join(sorted(map(render, axis.values))) for name, axis in space.axes.items()},
    }


def of_unproven_values(job: Job) -> dict[str, str]:
    return _digest(_UNPROVEN_VALUES, [*unproven_values_in(job.command), *unproven_values_in([job.serve or ""])])


def _digest(key: str, values: list[str]) -> dict[str, str]:
    """A value that only may be a secret can also choose the work. The digest is too short to give it away."""
    return {key: hashlib.sha256(repr(values).encode()).hexdigest()[:3]} if values else {}


def _digests(scenario: Scenario) -> dict[str, str]:
    """Of several files with one name, the last is known by that name and the others by their paths."""
    digests: dict[str, str] = {}
    for name in reversed(scenario.source_files()):
        with contextlib.suppress(OSError), Path(scenario.job.folder, name).open("rb") as file:
            key = f"contents of {Path(name).name}"
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
            digests[f"contents of ./{name}" if key in digests else key] = digest
    return digests
