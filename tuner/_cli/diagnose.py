"""`tune diagnose`."""

import contextlib
import os
from typing import Any

import click

from tuner._api.work import read_work
from tuner._cli import options
from tuner._cli.console import show_json
from tuner._cli.progress import ProgressView
from tuner._core.errors import InputError, TuneError
from tuner._host.cpu_lock import CpuLock
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._measure.work_options import WorkOptions
from tuner._report import diagnosis
from tuner._space.placeholders import check_filled
from tuner._space.plan import LaunchPlan
from tuner._study.experiment import Experiment

# The answer comes within a minute of the program's first step.
_WATCH_SECONDS = 40.0


@click.command(options_metavar="[OPTIONS] -- COMMAND...")
@options.named("serve", "requests", "header", "in_place", "allow_network", "wait")
@options.verbose
@options.as_json
@click.pass_obj
def command(argv: tuple[str, ...], /, as_json: bool, **given: Any) -> None:
    """Watch one run of an unedited PyTorch program, and say where its time goes and what there is to gain."""
    if not argv:
        raise InputError("give the program after --, as in: tune diagnose -- python train.py")
    job, _ = read_work(WorkOptions(argv, steps=not given["serve"], **given))
    scenario = scenario_of(job)
    host = scenario.survey()
    check_filled(scenario.context(host).command, (), (), "Write its value in the command.")
    with contextlib.ExitStack() as stack:
        view = stack.enter_context(contextlib.closing(ProgressView()))
        holder = f"a diagnosis in {os.getcwd()}"
        stack.callback(CpuLock(host.hardware.cpus, holder, view.notice if given["wait"] else None).close)
        measurer = stack.enter_context(contextlib.closing(LocalMeasurer(job, host)))
        view.notice(scenario.announcement_of_one_run())
        view.step("watching")
        found = Experiment(job, measurer, observer=view).watch(LaunchPlan(), _WATCH_SECONDS, "the program").diagnosis
    if found is None:
        raise TuneError("it called no PyTorch model, so there is nothing to diagnose.")
    if as_json:
        show_json(diagnosis.as_json(found))
    else:
        click.echo("\n".join(diagnosis.lines(found)))
