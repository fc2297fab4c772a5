"""`tune verify`."""

import contextlib
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tuner._api.work import read_work
from tuner._cli import options
from tuner._cli.console import notice, show_json
from tuner._cli.progress import ProgressView
from tuner._core.warnings import HOST_BUSY
from tuner._deploy import envfile
from tuner._deploy.verify import by_hand, host_for, recorded_in, verify
from tuner._host.cpu_lock import CpuLock
from tuner._host.host import differences
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._measure.work_options import WorkOptions
from tuner._report.serving import rate_held
from tuner._space.values import describe
from tuner._study.experiment import Experiment
from tuner._study.thresholds import MOST_PAIRS


@click.command()
@click.argument("file", type=Path, metavar="FILE [-- COMMAND...]")
@options.named("python")
@click.option("--serve", metavar="URL", help="Where the requests go, if the file does not say.")
@options.named("requests", "header", "in_place", "allow_network", "wait")
@options.verbose
@options.as_json
@click.pass_obj
def command(argv: tuple[str, ...], /, file: Path, wait: bool, as_json: bool, **given: Any) -> int:
    """Check that FILE still applies and still pays on this host. It runs the workload of FILE's study, or COMMAND."""
    say = notice if as_json else click.echo
    deployment = envfile.read(file)
    if deployment.record:
        recorded = recorded_in(deployment, file, WorkOptions(argv, **given))
    else:
        recorded = by_hand(deployment, file, WorkOptions(argv, **given), lambda work: read_work(work)[0])
    job = recorded.job
    scenario = scenario_of(job)
    interpreter = f", with {job.python}" if scenario.prepares_model else ""
    what = f"About to run, many times: {scenario.describe()}, in {job.folder}{interpreter}"
    say("\n".join(scenario.announcements(2 * MOST_PAIRS, what)))
    host = scenario.survey()
    changed = differences(recorded.host, host.identity(), "when tuned", "here") if recorded.host else []
    if recorded.host:
        say("\n".join(f"Differs: {line}" for line in changed) or "Hardware and versions are as when it was tuned.")
    host = host_for(deployment, host)
    with (
        contextlib.closing(CpuLock(host.hardware.cpus, f"tune verify {file}", notice if wait else None)),
        contextlib.closing(LocalMeasurer(job, host)) as measurer,
        contextlib.closing(ProgressView()) as view,
    ):
        experiment = Experiment(job, measurer, recorded.limits, view)
        outcome = verify(experiment, deployment, recorded)
    if experiment.host_was_busy:
        say(f"warning: {HOST_BUSY}")
    speedup, applied = outcome.measured.speedup, outcome.measured.sample.applied
    logging.getLogger(__name__).debug("seen in the running process: %s", describe(applied))
    if scenario.serves:
        say(rate_held("Under the file, the server", outcome.measured.sample, recorded.limits))
    say(f"Recorded: {recorded.speedup}. Now: {speedup}." if recorded.speedup else f"Over the plain command: {speedup}.")
    say(f"Failed: {outcome.problem}. Tune again on this host." if outcome.problem else "Verified.")
    if as_json:
        show_json(
            {"verified": not outcome.problem, "speedup": asdict(speedup), "differences": changed, "applied": applied}
        )
    return 1 if outcome.problem else 0
