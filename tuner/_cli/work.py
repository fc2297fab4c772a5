"""From the options that say what to measure to a job and its space."""

import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner._core.errors import InputError
from tuner._measure.host import Host
from tuner._measure.job import Job, Mode
from tuner._measure.scenarios.model import context_for, parse_workload
from tuner._space.environment import tuning_variables
from tuner._space.narrow import narrow
from tuner._space.space import Space
from tuner._space.spec import SpaceSpec, built_in_space, read_space, with_overrides

Options = dict[str, Any]


def read_work(options: Options, command: tuple[str, ...]) -> tuple[Job, SpaceSpec]:
    _check_combination(options, command)
    mode: Mode = (
        "workload" if not command else "steps" if options["steps"] else "metric" if options["metric"] else "wall"
    )
    spec = (
        read_space(options["space"])
        if options["space"]
        else built_in_space("command" if command else options["target"])
    )
    spec = with_overrides(spec, options["assignments"])
    listed = {
        name: os.environ[name] for name, entry in spec.entries.items() if entry.kind == "env" and name in os.environ
    }
    copied = (
        "target",
        "metric",
        "maximize",
        "decimal_mark",
        "objective",
        "tolerance",
        "one_at_a_time",
        "trial_timeout",
    )
    python = options["python"] or sys.executable
    job = Job(
        mode,
        python=os.path.abspath(python) if os.sep in python else python,
        folder=os.getcwd(),
        command=command,
        data=options["data"] and os.path.abspath(options["data"]),
        data_parallel=options["data_parallel"],
        inherited=tuning_variables(os.environ) | listed,
        **{name: options[name] for name in copied},
    )
    if command:
        return job, spec
    workload = parse_workload(options["workload"] or "resnet50")
    return replace(job, kind=workload.kind, name=workload.name, file=workload.file, source=workload.source), spec


def space_for(job: Job, spec: SpaceSpec, host: Host) -> Space:
    return narrow(spec, context_for(job, host.hardware, host.software), job.inherited)


def default_name(job: Job) -> str:
    if not job.command:
        name = Path(job.file).stem if job.file else job.name.rstrip("/").rpartition("/")[2]
        return f"{name}-{job.target}"
    script = next((word for word in job.command if word.endswith((".py", ".sh"))), job.command[0])
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '', Path(script).stem) or 'command'}-{job.mode}"


def _check_combination(options: Options, command: tuple[str, ...]) -> None:
    def flag(name: str) -> str:
        return "--" + name.replace("_", "-")

    for name in ("workload", "data") if command else ("steps", "metric", "data_parallel"):
        if options[name]:
            raise InputError(f"{flag(name)} {'does not go with a' if command else 'needs a'} command after --.")
    if not command and not options["target"]:
        raise InputError("say what to tune: --target train, --target infer, or a command after --.")
    if options["steps"] and options["metric"]:
        raise InputError("--steps and --metric are two ways to measure; choose one.")
    for name in ("maximize", "decimal_mark"):
        if options[name] and not options["metric"]:
            raise InputError(f"{flag(name)} needs --metric.")
    if command and not options["steps"] and (options["objective"] != "throughput" or options.get("max_p99")):
        raise InputError("a latency needs steps to time: use --steps, or print the latency and use --metric.")
    if command and "{" not in command[0] and not options.get("scheduler") and not shutil.which(command[0]):
        raise InputError(
            f"{command[0]} is not a program that can be run.\nNo shell is involved: give each argument on its own."
        )
    if options["metric"] is not None:
        try:
            groups = re.compile(options["metric"]).groups
        except re.error as error:
            raise InputError(f"--metric {options['metric']} is not a regular expression: {error}.") from error
        if not groups:
            raise InputError(f"--metric {options['metric']} needs a group around the number, as in 'time: (\\S+)'.")
