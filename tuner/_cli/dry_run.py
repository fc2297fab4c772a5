"""`tune --dry-run`."""

import math

from rich.text import Text

from tuner._cli.console import show, show_json
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of
from tuner._report.summary import table
from tuner._space.space import Space
from tuner._space.values import describe, render
from tuner._study.thresholds import DEFAULT_TRIALS, expected_launches

# Rough: start-up and turns for ResNet-50 on a server core of the last years. Nothing is run to refine it.
_LAUNCH_SECONDS = {"train": 14, "infer": 11}


def show_space(job: Job, space: Space, trials: int | None, *, as_json: bool) -> None:
    combinations = math.prod(len(axis.values) for axis in space.axes.values())
    launches = expected_launches(min(trials or DEFAULT_TRIALS, combinations + 1))
    seconds = launches * _LAUNCH_SECONDS[job.target] if job.kind == "vision" and job.target else None
    if as_json:
        show_json(
            {
                "space": {name: axis.values for name, axis in space.axes.items()},
                "baseline": space.baseline,
                "left_out": [{"name": out.name, "values": out.values, "reason": out.reason} for out in space.left_out],
                "estimated_seconds": seconds,
            }
        )
        return
    rows = [
        [name, ", ".join(map(render, axis.values))]
        for name, axis in space.axes.items()
        if axis.fixed or len(axis.values) > 1
    ]
    left_out = [[out.name, ", ".join(map(render, out.values)), out.reason] for out in space.left_out]
    estimate = (
        f"roughly {math.ceil(seconds / 60)} minutes for a model of ResNet-50's size"
        if seconds
        else f"which start your work about {2 * launches} times. How long that takes shows once the study runs"
    )
    show(
        [
            Text(f"{scenario_of(job).describe()}\n{space.context.hardware.describe()}\n"),
            table(["searched", "values"], rows),
            Text(),
            table(["left out", "values", "why"], left_out) if left_out else Text("Nothing is left out."),
            Text(),
            Text(f"Baseline: {describe(space.baseline) or 'as it is'}"),
            Text(f"At most about {launches} measurements with the confirmation, {estimate}."),
        ]
    )
