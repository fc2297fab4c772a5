"""`tune --dry-run`."""

from rich.text import Text

from tuner._cli.console import show, show_json
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of
from tuner._report.summary import table
from tuner._space.space import Space
from tuner._space.values import describe, render
from tuner._study.forecast import forecast, measurements


def show_space(job: Job, space: Space, trials: int | None, timeout: float | None, *, as_json: bool) -> None:
    seconds, how_long = forecast(job, space, trials, timeout)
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
    show(
        [
            Text(f"{scenario_of(job).describe()}\n{space.context.hardware.describe()}\n"),
            table(["searched", "values"], rows),
            Text(),
            table(["left out", "values", "why"], left_out) if left_out else Text("Nothing is left out."),
            Text(),
            Text(f"Baseline: {describe(space.baseline) or 'as it is'}"),
            Text(f"At most about {measurements(space, trials)} measurements with the confirmation. {how_long}"),
        ]
    )
