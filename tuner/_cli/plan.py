"""`tune plan`."""

import sys
from dataclasses import asdict
from pathlib import Path

import click
from rich.text import Text

from tuner._cli import options
from tuner._cli.console import show, show_json
from tuner._core.errors import InputError
from tuner._host.detect import detect
from tuner._host.libraries import find_libraries
from tuner._host.software import Software
from tuner._report.summary import table
from tuner._runtime.base.sysfs import format_list
from tuner._space.layout import Unfit
from tuner._space.narrow import exactly, narrow
from tuner._space.plan import instances_of
from tuner._space.setting import Context
from tuner._space.spec import SpaceSpec, with_overrides
from tuner._space.values import Settings, describe


@click.command()
@options.sysroot
@options.named("assignments")
@options.as_json
def command(sysroot: Path | None, assignments: tuple[str, ...], as_json: bool) -> None:
    """Show the launch that settings lead to. Instances are pinned and their memory bound, unless you say otherwise."""
    hardware, software = detect(sysroot), Software(sys.executable, libraries=find_libraries())
    spec = with_overrides(SpaceSpec(), assignments)
    space = narrow(spec, Context(hardware, software, has_loader=True), {})
    for name, axis in space.axes.items():
        if not axis.fixed:
            raise InputError(f"a plan takes one value for {name}.")
    given: Settings = {name: axis.values[0] for name, axis in space.axes.items()}
    choice = given if given.get("pinned") is False else {"pinned": True, "numa_bind": True, **given}
    try:
        settings = exactly(space, choice)
    except Unfit:
        # More threads than cores can only mean SMT.
        if "smt" in given or not hardware.has_smt or (smt := space.try_resolve(choice | {"smt": True})) is None:
            raise
        settings = smt
    instances = instances_of(space.plan(settings), hardware, software.libraries)
    used = {cpu for instance in instances for cpu in instance.cpus}
    idle = [core.cpus[0] for core in hardware.cores if used.isdisjoint(core.cpus)]
    if as_json:
        show_json({"settings": settings, "instances": [asdict(instance) for instance in instances], "idle_cores": idle})
        return
    rows = [
        [
            str(index),
            format_list(instance.cpus),
            "unbound" if instance.numa_node is None else f"node {instance.numa_node}",
        ]
        for index, instance in enumerate(instances)
    ]
    variables = [f"{name}={value}" for name, value in instances[0].env.items() if name != "TUNE_INSTANCE"]
    idle_line = f"{len(idle)} idle core(s): {format_list(idle)}" if idle else "No core is idle."
    show(
        [
            Text(describe(settings) + "\n"),
            table(["instance", "CPUs", "memory"], rows),
            Text("\n".join(["", idle_line, "", *variables])),
        ]
    )
