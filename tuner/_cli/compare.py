"""`tune compare`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tuner._api.work import read_work, space_for
from tuner._cli import options
from tuner._cli.console import show, show_json
from tuner._cli.side_by_side import Row, measure_rows, refuse_what_is_lacking
from tuner._core.errors import InputError
from tuner._deploy import envfile
from tuner._deploy.run import placeholder_values
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of
from tuner._measure.work_options import WorkOptions
from tuner._report.summary import table
from tuner._report.wording import number
from tuner._space.checks import lacking
from tuner._space.narrow import exactly
from tuner._space.plan import LaunchPlan, instances_of
from tuner._space.spec import SpaceSpec, only_named, with_overrides


@click.command(cls=options.GroupedCommand, options_metavar="[OPTIONS]")
@click.argument("entries", nargs=-1, required=True, metavar="ENTRY... [-- COMMAND...]")
@options.of(WorkOptions)
@options.verbose
@options.as_json
@click.option(
    "--pairs", type=click.IntRange(min=3), metavar="N", default=4, help="Fresh pairs for each row. Default: 4."
)
@click.pass_obj
def command(argv: tuple[str, ...], /, entries: tuple[str, ...], pairs: int, as_json: bool, **given: Any) -> None:
    """Measure each ENTRY beside the first; a single one, beside the baseline.

    \b
    An ENTRY is NAME:SETTING=VALUE[,SETTING=VALUE], an env file, or the word baseline:
    tune compare --target infer unbound:pinned=true bound:pinned=true,omp_proc_bind=close
    """
    job, spec = read_work(WorkOptions(argv, **given))
    host = scenario_of(job).survey()
    plans = dict(_entry(text, job, spec, host) for text in (("baseline", *entries) if len(entries) == 1 else entries))
    if len(plans) < max(2, len(entries)):
        raise InputError("two entries have the same name.")
    rows = measure_rows(job, host, plans, pairs, wait=given["wait"])
    if as_json:
        show_json({"unit": scenario_of(job).objective.unit, "rows": [row.as_json() for row in rows]})
    else:
        show(
            [
                table(
                    ["name", "dtype", "threads", "ISA", scenario_of(job).objective.unit, "speed-up"],
                    [_cells(row, row is rows[0]) for row in rows],
                )
            ]
        )


def _entry(text: str, job: Job, spec: SpaceSpec, host: Host) -> tuple[str, LaunchPlan]:
    if text != "baseline" and (Path(text).is_file() or "=" not in text):
        return text, _plan_in(Path(text), job, spec, host)
    named = re.fullmatch(r"([^=]*):(.*)", text)
    name, listed = named.groups() if named else (text, text)
    assignments = [] if text == "baseline" else re.split(r",(?=\s*[A-Za-z_][\w-]*=)", listed)
    overridden = with_overrides(spec, assignments)
    own = [key for key, entry in overridden.entries.items() if entry is not spec.entries.get(key)]
    space = space_for(job, only_named(overridden), host)
    refuse_what_is_lacking(space)
    if several := [key for key in own if key in space.axes and not space.axes[key].fixed]:
        raise InputError(f"{name} must give {several[0]} one value.")
    fixed = {key: axis.values[0] for key, axis in space.axes.items() if axis.fixed}
    return name, space.baseline_plan if text == "baseline" else space.plan(exactly(space, fixed))


def _plan_in(path: Path, job: Job, spec: SpaceSpec, host: Host) -> LaunchPlan:
    deployment = envfile.read(path)
    space, plan = space_for(job, only_named(spec), host), deployment.plan
    if problem := lacking(plan, host.hardware):
        raise InputError(f"{path}: {problem}.")
    instances = instances_of(plan, host.hardware, host.software.libraries)
    base = space.baseline_plan
    return replace(
        plan,
        env=base.env | plan.env,
        placeholders=base.placeholders | placeholder_values(deployment),
        hooked=plan.hooked or base.hooked,
        data_parallel=space.context.training and len(instances) > 1,
    )


def _cells(row: Row, is_first: bool) -> list[str]:
    applied, env, instances = row.sample.applied, row.plan.env, len(row.sample.instance_cpus)
    threads = applied.get("threads") or env.get("OMP_NUM_THREADS", "default")
    return [
        row.name,
        applied.get("dtype") or row.plan.placeholders.get("dtype", "-"),
        f"{instances} x {threads}" if instances > 1 else threads,
        applied.get("isa") or env.get("ONEDNN_MAX_CPU_ISA", "default"),
        number(row.time),
        "1.00x" if is_first else str(row.speedup),
    ]
