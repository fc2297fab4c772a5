"""A POSIX launcher that needs no Python. It works out CPU ids where it runs."""

from pathlib import Path

from tuner._deploy.deployment import deployment_of
from tuner._deploy.formats.preamble import preamble
from tuner._results.result import Result
from tuner._space.layout import Layout

_HERE = Path(__file__).parent


def awk_variables(layout: Layout) -> list[str]:
    values = {
        "per_socket": layout.instances_per_socket or 0,
        "threads": layout.threads or 1,
        "smt": int(layout.smt),
        "performance_only": int(layout.performance_only),
        "bind_memory": int(layout.bind_memory),
    }
    return [word for name, value in values.items() for word in ("-v", f"{name}={value}")]


def write(result: Result) -> str:
    deployment, plan = deployment_of(result), result.plan
    text = "\n".join(["#!/bin/sh", "# Usage: THIS_FILE COMMAND...", *deployment.comments(), preamble(deployment)])
    if not plan.layout.pinned:
        return text + 'export TUNE_INSTANCE=0 TUNE_INSTANCES=1\nexec "$@"\n'
    places = (
        f"tune_places=$(awk {' '.join(awk_variables(plan.layout))} '\n{(_HERE / 'place.awk').read_text()}') || exit 1\n"
    )
    return f"{text}{places}tune_ranks={'yes' if plan.data_parallel else 'no'}\n{(_HERE / 'start.sh').read_text()}"
