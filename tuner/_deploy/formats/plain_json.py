"""The whole deployment as data."""

import json
from dataclasses import asdict

from tuner._deploy.deployment import deployment_of
from tuner._deploy.envfile import FORMAT
from tuner._results.result import Result


def write(result: Result) -> str:
    deployment, plan = deployment_of(result), result.plan
    document = {
        "format": FORMAT,
        **{name: deployment.record[name] for name in ("study", "verdict", "speedup", "host", "settings")},
        "conclusive": result.conclusive,
        "host_busy": result.host_busy,
        "env": deployment.variables,
        "args": plan.placeholders,
        "layout": asdict(deployment.plan.layout),
        "clear_inherited": plan.clears_inherited,
        "data_parallel": plan.data_parallel,
    }
    return json.dumps(document, indent=2) + "\n"
