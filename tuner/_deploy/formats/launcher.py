"""A POSIX launcher that needs no Python. It works out CPU ids where it runs."""

from pathlib import Path

from tuner._deploy.deployment import deployment_of
from tuner._deploy.formats.preamble import preamble
from tuner._results.result import Result
from tuner._space.catalog.openmp import BINDING, SHARED_CPUS
from tuner._space.layout import Layout

_HERE = Path(__file__).parent


def awk_variables(layout: Layout) -> list[str]:
    values = {
        "per_socket": layout.instances_per_socket or 0,
        "instances": layout.instances or 0,
        "threads": layout.threads or 1,
        "smt": int(layout.smt),
        "performance_only": int(layout.performance_only),
        "bind_memory": int(layout.bind_memory),
    }
    return [word for name, value in values.items() for word in ("-v", f"{name}={value}")]


def write(result: Result) -> str:
    deployment = deployment_of(result)
    plan, binding = deployment.plan, " ".join(sorted(deployment.plan.env.keys() & BINDING))
    parts = ["#!/bin/sh", "# Usage: THIS_FILE COMMAND...", *deployment.comments(), preamble(deployment)]
    if plan.layout.pinned or binding:
        program = (_HERE / "place.awk").read_text().replace("'", "'\\''")
        parts.append(f"tune_places=$(awk {' '.join(awk_variables(plan.layout))} '\n{program}') || exit 1")
    if binding:
        warning = f"warning: {binding} is left out: {SHARED_CPUS}."
        parts.append(f"case $tune_places in @*) unset {binding}; echo '{warning}' >&2 ;; esac")
    if not plan.layout.pinned:
        return "\n".join([*parts, 'export TUNE_INSTANCE=0 TUNE_INSTANCES=1\nexec "$@"\n'])
    return "\n".join([*parts, f"tune_ranks={'yes' if plan.data_parallel else 'no'}", (_HERE / "start.sh").read_text()])
