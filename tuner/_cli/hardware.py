"""`tune hardware`."""

import os
from pathlib import Path

import click
from rich.text import Text

from tuner._cli import options
from tuner._cli.console import show, show_json
from tuner._host.detect import detect
from tuner._host.libraries import find_libraries
from tuner._report.advice import about_the_machine, about_the_shell
from tuner._report.summary import table
from tuner._runtime.base.sysfs import format_list


@click.command()
@options.sysroot
@options.as_json
def command(sysroot: Path | None, as_json: bool) -> None:
    """Show the CPUs that this process may use, with advice. It changes nothing."""
    hardware = detect(sysroot)
    advice = list(about_the_machine(hardware, sysroot or Path("/")))
    advice += [] if sysroot else about_the_shell(hardware, os.environ, find_libraries())
    efficiency = sorted(cpu for core in hardware.cores if core.efficiency for cpu in core.cpus)
    if as_json:
        show_json(
            {
                "model": hardware.model,
                "sockets": hardware.sockets,
                "physical_cores": len(hardware.cores),
                "cpus": hardware.cpus,
                "efficiency_cpus": efficiency,
                "numa_nodes": hardware.numa_nodes,
                "cpu_quota": hardware.cpu_quota,
                "memory_bytes": hardware.memory,
                "isa": hardware.isa_levels,
                "advice": advice,
            }
        )
        return
    facts = hardware.identity() | {
        "CPUs": format_list(hardware.cpus),
        "ISA": ", ".join(hardware.isa_levels) or "unknown",
    }
    facts |= {"efficiency CPUs": format_list(efficiency)} if efficiency else {}
    facts |= {"memory": f"{hardware.memory / 2**30:.1f} GB"} if hardware.memory else {}
    for node, cpus in hardware.numa_nodes.items():
        facts[f"node {node}"] = (f"CPUs {format_list(cpus)}" if cpus else "no CPUs") + ", no memory" * (
            node not in hardware.nodes_with_memory
        )
    header, *rows = map(list, facts.items())
    show(
        [
            table(header, rows),
            Text("\nAdvice:" if advice else "\nNothing to advise."),
            *(Text(f"- {line}") for line in advice),
        ]
    )
