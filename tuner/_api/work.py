"""From the options that say what to measure to a job and its space."""

import itertools
import os
import re
import shutil
import sys
from dataclasses import replace

from tuner._core.errors import InputError
from tuner._core.secrets import holds_a_secret
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.scenarios import SCENARIOS, scenario_of
from tuner._measure.work_options import WorkOptions
from tuner._space.environment import tuning_variables
from tuner._space.narrow import narrow
from tuner._space.placeholders import placeholders_in
from tuner._space.space import Space
from tuner._space.spec import SpaceSpec, built_in_space, read_space, with_overrides


def read_work(options: WorkOptions, *, runs_here: bool = True, limits_latency: bool = False) -> tuple[Job, SpaceSpec]:
    common = _common_job(options)
    job = next(filter(None, (scenario.job_for(options, common) for scenario in SCENARIOS)))
    scenario, command = scenario_of(job), options.command
    options.refuse_all_but(scenario.takes)
    if not scenario.has_steps and (options.objective != "throughput" or limits_latency):
        raise InputError("a latency needs steps to time: use --steps, or print the latency and use --metric.")
    if options.job_length and not (scenario.has_steps and not scenario.serves and options.objective == "throughput"):
        raise InputError("--job-length is for the throughput of a script with --steps, a built-in model or a factory.")
    if command and "{" not in command[0] and runs_here and not shutil.which(command[0]):
        raise InputError(
            f"{job.for_storing().command[0]} is not a program that can be run.\n"
            "No shell is involved: give each argument on its own."
        )
    if runs_here and (script := _script_of(command)) and not os.path.exists(script):
        raise InputError(f"{script} does not exist.\nThe command runs in this folder, {os.getcwd()}.")
    spec = read_space(options.space) if options.space else built_in_space(scenario.default_space())
    spec = with_overrides(spec, options.assignments, placeholders_in(command))
    _refuse_secrets(spec)
    listed = {
        name: os.environ[name] for name, entry in spec.entries.items() if entry.kind == "env" and name in os.environ
    }
    return replace(job, inherited=tuning_variables(os.environ) | listed), spec


def space_for(job: Job, spec: SpaceSpec, host: Host) -> Space:
    scenario = scenario_of(job)
    context = scenario.context(host)
    keeps_answers = (scenario.runs_user_code or context.generates) and job.tolerance is None
    return narrow(spec, replace(context, keeps_answers=keeps_answers), job.inherited)


def _script_of(command: tuple[str, ...]) -> str | None:
    """The file that Python or torchrun is to run, where that is plain to see."""
    if not command or not re.fullmatch(r"python[\d.]*|torchrun", os.path.basename(command[0])):
        return None
    words = itertools.takewhile(lambda word: not re.match("-[A-Za-z]*[cm]|--module|--no.python", word), command[1:])
    return next((word for word in words if word.endswith(".py") and not re.match(r"-|.*\{", word)), None)


def _refuse_secrets(spec: SpaceSpec) -> None:
    for name, entry in spec.entries.items():
        if entry.kind != "settings" and any(holds_a_secret(name, str(value)) for value in entry.values):
            raise InputError(
                f"{name} holds a secret, and the values of a space are stored and exported.\n"
                "Take it out of the space, and give it in the command or in your environment."
            )


def _common_job(options: WorkOptions) -> Job:
    python = options.python or sys.executable
    return Job(
        mode="",
        python=os.path.abspath(python) if os.sep in python else python,
        folder=os.getcwd(),
        target=options.target,
        data=os.path.abspath(options.data) if options.data else None,
        command=options.command,
        metric=options.metric,
        maximize=options.maximize,
        decimal_mark=options.decimal_mark,
        objective=options.objective,
        tolerance=options.tolerance,
        job_length=options.job_length,
        data_parallel=options.data_parallel,
        one_at_a_time=options.one_at_a_time,
        in_place=options.in_place,
        allow_network=options.allow_network,
        trial_timeout=options.trial_timeout,
    )
