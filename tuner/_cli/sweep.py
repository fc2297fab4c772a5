"""`tune sweep`."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from tuner._api.work import read_work, space_for
from tuner._cli import options
from tuner._cli.console import notice, show, show_json
from tuner._cli.side_by_side import measure_rows, refuse_what_is_lacking
from tuner._core.errors import InputError, unknown
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of
from tuner._measure.work_options import WorkOptions
from tuner._report.summary import table
from tuner._report.wording import number
from tuner._space.narrow import exactly
from tuner._space.plan import LaunchPlan
from tuner._space.space import THREADS
from tuner._space.spec import SpaceSpec, only_named, with_overrides
from tuner._space.values import as_number, render
from tuner._storage.files import write_atomically
from tuner._study.plateau import plateau
from tuner._study.verdict import ONE_LOOK, log_error

_BAR_WIDTH = 30


@click.command(cls=options.GroupedCommand, options_metavar="[OPTIONS]")
@click.argument("setting", metavar="SETTING[=VALUE,VALUE] [-- COMMAND...]")
@options.of(WorkOptions)
@options.verbose
@options.as_json
@click.option(
    "--pairs", type=click.IntRange(min=3), metavar="N", default=3, help="Fresh pairs for each value. Default: 3."
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Also write the plot as HTML.")
@click.pass_obj
def command(
    argv: tuple[str, ...], /, setting: str, pairs: int, output: Path | None, as_json: bool, **given: Any
) -> None:
    """Measure one setting across its range, each value beside the first.

    \b
    tune sweep threads_per_instance --target infer --workload mlp
    """
    job, spec = read_work(WorkOptions(argv, **given))
    host = scenario_of(job).survey()
    name, _, listed = setting.partition("=")
    name = THREADS if name == "threads" and name not in spec.entries else name
    plans = _plans(name, job, with_overrides(spec, [f"{name}={listed}"] if listed else []), host)
    rows = measure_rows(job, host, plans, pairs, wait=given["wait"])
    speedups = [row.speedup.estimate for row in rows]
    is_threads = name in (THREADS, "OMP_NUM_THREADS") and all(label.isdigit() for label in plans)
    ideal = [int(row.name) / int(rows[0].name) for row in rows] if is_threads else None
    efficiency = (
        [speedup / best for speedup, best in zip(speedups, ideal, strict=True)] if ideal else [None] * len(rows)
    )
    error = statistics.median(log_error(row.speedup, row.pairs - 1, ONE_LOOK) for row in rows[1:])
    first, last = plateau([1 / speedup for speedup in speedups], error)
    if output:
        from tuner._report.figures import sweep_figure

        write_atomically(output, sweep_figure(name, list(plans), speedups, ideal).to_html())
        notice(f"Wrote {output}.")
    if as_json:
        documents = [row.as_json() | {"efficiency": share} for row, share in zip(rows, efficiency, strict=True)]
        show_json({"setting": name, "unit": scenario_of(job).objective.unit, "rows": documents})
        return
    cells = [
        [
            row.name,
            number(row.time),
            str(row.speedup) if index else "1.00x",
            "" if share is None else f"{share:.0%}",
            "#" * round(_BAR_WIDTH * row.speedup.estimate / max(speedups)),
        ]
        for index, (row, share) in enumerate(zip(rows, efficiency, strict=True))
    ]
    best = rows[first].name if first == last else f"{rows[first].name} to {rows[last].name}, equal within the noise"
    show(
        [
            table([name, scenario_of(job).objective.unit, "speed-up", "efficiency" if ideal else "", ""], cells),
            Text(f"\nBest: {best}."),
        ]
    )


def _plans(name: str, job: Job, spec: SpaceSpec, host: Host) -> dict[str, LaunchPlan]:
    if name not in spec.entries:
        raise unknown("setting", name, spec.entries)
    named = only_named(spec)
    if spec.entries[name].explicit:
        refuse_what_is_lacking(space_for(job, named, host))
    space = space_for(job, replace(named, entries=named.entries | {name: spec.entries[name]}), host)
    axis = space.axes[name]
    values = [value for value in axis.values if value is not None or name != THREADS]
    if axis.numbers:
        values.sort(key=lambda value: as_number(value) or 0)
    if len(values) < 2:
        reasons = "".join(
            f" {render(out.values[0])} is left out: {out.reason}." for out in space.left_out if out.name == name
        )
        raise InputError(f"{name} has fewer than two values here.{reasons}")
    fixed = {key: each.values[0] for key, each in space.axes.items() if each.fixed}
    return {render(value): space.plan(exactly(space, fixed | {name: value})) for value in values}
