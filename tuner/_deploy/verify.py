"""Does an env file still apply, and still pay, on this host?"""

import os
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tuner._core.errors import InputError, TuneError
from tuner._core.named_secrets import MASK
from tuner._deploy.command_file import read_command
from tuner._deploy.deployment import BATCH
from tuner._deploy.envfile import Deployment
from tuner._deploy.run import libraries_here
from tuner._deploy.secret_variables import for_a_shell, variables_in
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of
from tuner._measure.servers.address import PORT, parse_headers
from tuner._measure.user_program import UserProgram
from tuner._measure.work_options import WorkOptions
from tuner._results.result import Confirmed, Interval, Limits
from tuner._space.checks import lacking
from tuner._space.layout import Unfit
from tuner._space.placeholders import check_filled
from tuner._space.plan import LaunchPlan, instances_of
from tuner._storage.files import study_folder
from tuner._study.confirm import confirm, hold_claim
from tuner._study.estimates import USUAL_PAIR_SECONDS
from tuner._study.experiment import Experiment, stopped_by
from tuner._study.thresholds import LEAST_GAIN, LEAST_LOW, UNDECIDED_GAIN
from tuner._study.verdict import Claim, is_gain, summary_of

# Hosts of one kind differ, so a file passes while it may still give this share of the logarithm of its gain.
_KEPT_SHARE = 0.75
# A pair is given this many times what the baseline ran for in the study, so that it gets as far.
_RUNS_A_PAIR = 3


@dataclass(frozen=True)
class Recorded:
    """An env file's record of its study."""

    verdict: str
    # None for a file that was written by hand.
    speedup: Interval | None
    host: dict[str, str]
    limits: Limits
    job: Job
    baseline: LaunchPlan
    run_seconds: float = 0.0


@dataclass(frozen=True)
class Verification:
    measured: Confirmed
    problem: str | None


def recorded_in(deployment: Deployment, file: Path, given: WorkOptions) -> Recorded:
    """With paths that this host lacks replaced by its own, and with the given command as the workload if there is one.

    What the study was allowed to write to and to reach is never taken from the file.
    """
    command, headers = given.command, given.header
    given.refuse(("requests",), "is for a file that was written by hand")
    try:
        recorded = TypeAdapter(Recorded).validate_python(deployment.record)
    except ValidationError as error:
        raise InputError(
            "the file has no whole '# tune.record:' line, which names its workload.\nExport it again."
        ) from error
    filed_as = str(deployment.record.get("filed_as") or deployment.record.get("study"))
    job = recorded.job if command else _with_its_command(recorded.job, filed_as, file)
    sent = set(map(str.lower, parse_headers(headers)))
    if missing := [name for name in job.headers if name.lower() not in sent]:
        raise InputError(f"the study sent the header {missing[0]}, whose value is never stored. Give it with --header.")
    if not command and variables_in(job.command) and MASK in shlex.join(job.command):
        raise InputError(
            "the study's command has a masked value, which is never stored. Give the whole command after --:\n"
            f"{for_a_shell(job.command)}"
        )
    if given.serve and not job.serve:
        raise InputError("--serve is for a file that was tuned on a server.")
    if job.serve and not given.serve and MASK in job.serve:
        raise InputError(f"the study's URL has a secret, which is never stored. Give it with --serve: {job.serve}")
    job = replace(
        job,
        headers=headers,
        serve=given.serve or job.serve,
        in_place=given.in_place,
        allow_network=given.allow_network,
        python=given.python or (job.python if shutil.which(job.python) else sys.executable),
        folder=job.folder if os.path.isdir(job.folder) and not command else os.getcwd(),
    )
    if command or given.serve:
        job = scenario_of(job).with_command(command or job.command)
    return replace(recorded, job=job)


def by_hand(deployment: Deployment, file: Path, given: WorkOptions, job_for: Callable[[WorkOptions], Job]) -> Recorded:
    """Such a file must beat the plain command. One that changes a model is timed on that program's work."""
    if not given.command:
        raise InputError(
            "the file has no '# tune.record:' line, which names its workload.\n"
            f"Give the command after --, as in: tune verify {shlex.quote(str(file))} -- python your_script.py"
        )
    plan = deployment.plan
    job = job_for(replace(given, steps=not given.serve and (plan.hooked or plan.changes_model)))
    command = [word.replace(PORT, "0") for word in job.command] if job.serve else job.command
    check_filled(command, (), (), "The plain command has no value for it, so write one in its place.")
    return Recorded("faster", None, {}, Limits(), job, LaunchPlan())


def _with_its_command(job: Job, study: str, file: Path) -> Job:
    """The env file of an earlier release holds the command itself."""
    if job.command or not isinstance(scenario_of(job), UserProgram):
        return job
    if command := read_command(study, (file.parent, job.folder / study_folder(study), study_folder(study))):
        return replace(job, command=command)
    raise InputError(
        f"the file holds no command, and its study, {study}, is not beside it.\n"
        f"Give the command after --, as in: tune verify {shlex.quote(str(file))} -- python your_script.py"
    )


def host_for(deployment: Deployment, host: Host) -> Host:
    """The host with the libraries that `tune run` would preload. Fails if the plan cannot be launched on it."""
    libraries = host.software.libraries | libraries_here(deployment, host.software.python)
    if problem := lacking(deployment.plan, host.hardware):
        raise TuneError(f"the file does not apply on this host: {problem}.")
    try:
        instances_of(deployment.plan, host.hardware, libraries)
    except Unfit as error:
        raise TuneError(f"the file does not apply on this host: {error}") from error
    return replace(host, software=replace(host.software, libraries=libraries))


def verify(experiment: Experiment, deployment: Deployment, recorded: Recorded) -> Verification:
    batch = {name: text for name, text in recorded.baseline.env.items() if name == BATCH}
    experiment.observer.step("measuring the file beside its baseline, on fresh processes")
    claim = Claim(replace(deployment.plan, env=batch | deployment.plan.env))
    confirm(experiment, [claim], recorded.baseline, max(USUAL_PAIR_SECONDS, _RUNS_A_PAIR * recorded.run_seconds))
    if not claim.failed:
        hold_claim(experiment, claim)
    if claim.failed and (failure := claim.failed.failure):
        raise stopped_by("the baseline" if failure.in_reference else "a run under the file", failure, claim.failed.log)
    measured = summary_of(claim)
    now, then, problem = measured.speedup, recorded.speedup, None
    if then is None:
        problem = None if is_gain(measured) else "the runs do not show a gain over the plain command"
    elif recorded.verdict != "faster":
        problem = "it is slower than when it was tuned" if now.high < then.low / LEAST_GAIN else None
    elif now.estimate < LEAST_LOW and now.high < then.estimate:
        problem = "the gain is gone"
    elif now.high < then.low**_KEPT_SHARE:
        problem = "much of the gain is gone"
    elif now.estimate < LEAST_LOW:
        problem = "the runs do not show the gain"
    elif not is_gain(measured) and now.low < 1 / UNDECIDED_GAIN:
        problem = "the runs differ too much to tell"
    if not problem and (broken := recorded.limits.not_shown_by(measured.sample)):
        problem = f"it has {broken}"
    return Verification(measured, problem)
