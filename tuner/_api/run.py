"""Runs a study from its options to its exported files."""

import contextlib
import importlib.util
import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tuner._api.options import StudyOptions
from tuner._api.process_state import libraries_quiet
from tuner._api.work import read_work, space_for
from tuner._core.errors import InputError, TuneError, from_os_error
from tuner._core.secrets import masked_names, masked_typed
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._deploy.deployment import deployment_of
from tuner._deploy.study_files import write_files
from tuner._host.cpu_lock import CpuLock
from tuner._host.detect import detect
from tuner._host.host import Host
from tuner._measure.cluster.coordinator import ClusterMeasurer
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._results.result import Limits, Result, Trial
from tuner._space.space import INHERITED, Space
from tuner._storage.files import refuse_database_as_name, study_folder
from tuner._study.budget import Budget
from tuner._study.experiment import Experiment
from tuner._study.observer import Observer
from tuner._study.thresholds import DEFAULT_TRIALS, expected_launches

if TYPE_CHECKING:
    import optuna

# Kept back from --timeout for start-up and for writing the results.
_WRAP_UP_SECONDS = 2.0


@dataclass(frozen=True)
class Finished:
    result: Result
    trials: list[Trial]
    env_file: Path
    study: "optuna.Study"
    # Without its password.
    storage: str


@dataclass(frozen=True)
class Setup:
    """A study that is ready to start."""

    name: str
    job: Job
    host: Host
    space: Space
    cluster: ClusterMeasurer | None


@contextlib.contextmanager
def set_up(options: StudyOptions, observer: Observer, sysroot: Path | None = None) -> Iterator[Setup]:
    job, spec = read_work(options, runs_here=not options.scheduler, limits_latency=options.max_p99 is not None)
    job = replace(job, watches_memory=bool(options.max_memory))
    if options.target != "generate":
        options.refuse(("max_first_token",), "needs --target generate")
    scenario = scenario_of(job)
    name = options.study or scenario.default_name()
    if options.study and not study_folder(name).is_dir():
        refuse_database_as_name(name)
    if options.mlflow and not importlib.util.find_spec("mlflow"):
        raise InputError("--mlflow needs MLflow.\nInstall the [mlflow] extra.")
    cluster = ClusterMeasurer(options.scheduler, job, name, observer.notice) if options.scheduler else None
    with contextlib.closing(cluster) if cluster else contextlib.nullcontext():
        host = cluster.admit_workers() if cluster else scenario.survey()
        if sysroot:
            host = replace(host, hardware=detect(sysroot), software=replace(host.software, dtypes=None))
        yield Setup(name, job, host, space_for(job, spec, host), cluster)


def run(options: StudyOptions, observer: Observer, typed: Sequence[str] = ()) -> Finished:
    """`typed` holds the command line's arguments, which the report shows for resuming."""
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        try:
            setup = stack.enter_context(set_up(options, observer))
            if setup.cluster is None:
                waiting, on_wait = time.monotonic(), observer.notice if options.wait else None
                stack.callback(CpuLock(setup.host.hardware.cpus, f"study {setup.name}", on_wait).close)
                began += time.monotonic() - waiting
            measurer = setup.cluster or stack.enter_context(contextlib.closing(LocalMeasurer(setup.job, setup.host)))
            stack.enter_context(libraries_quiet())
            limits = Limits(
                options.max_p99, int(options.max_memory) if options.max_memory else None, options.max_first_token
            )
            budget = Budget(began + (options.timeout or math.inf) - _WRAP_UP_SECONDS)
            finished = _run_stored(options, setup, Experiment(setup.job, measurer, limits, observer, budget), typed)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise from_os_error(error) from error
    result = finished.result
    late = [*deployment_of(result).warnings(), *_log_to_mlflow(options.mlflow, finished)]
    return replace(finished, result=replace(result, warnings=(*result.warnings, *late)))


def _run_stored(options: StudyOptions, setup: Setup, experiment: Experiment, typed: Sequence[str]) -> Finished:
    # Optuna takes a second to import, which a mistake in the options should not have to wait for.
    from tuner._report import dashboard
    from tuner._storage.as_begun import as_begun, inheriting_as_begun
    from tuner._storage.database import Database
    from tuner._storage.identity import identity_of
    from tuner._storage.store import Store
    from tuner._study.phases import run_study

    job, space, host, notice = setup.job, setup.space, setup.host, experiment.observer.notice
    database = Database(options.storage, create=True, notify=notice)
    store = Store.open(database, setup.name)
    with database.only_controller_of(setup.name, study_folder(store.filed_as)):
        store.attach_log = dashboard.attach_log
        begun = store.identity()
        if begun and store.trials():
            space = as_begun(space, begun, store.named())
        identity = identity_of(inheriting_as_begun(job, begun, os.environ), host, space, experiment.limits)
        store.begin(job, identity, time.time(), [name for name, axis in space.axes.items() if axis.explicit])
        store.save_typed(_masked(typed, job))
        dashboard.publish_so_far(store)
        for line in _announcements(setup, options):
            notice(line)
        for left_out in space.left_out:
            experiment.observer.detail(str(left_out))
        try:
            result = run_study(
                experiment, space, store, host, total=options.trials, seed=options.seed, sampler=options.sampler
            )
        except BaseException as error:
            experiment.measurer.close()
            database.patient = False
            with contextlib.suppress(TuneError):
                store.clear_running()
                dashboard.publish_so_far(store)
                if isinstance(error, KeyboardInterrupt) and 1 < (done := len(store.trials())) < (
                    options.trials or math.inf
                ):
                    notice(f"To have the best settings so far confirmed, repeat the command with --trials {done}.")
            raise
        env_file, trials = write_files(result), store.trials()
        dashboard.publish(store, result, trials, env_file)
    return Finished(result, trials, env_file, store.study, database.shown)


def _masked(typed: Sequence[str], job: Job) -> list[str]:
    """Nothing is kept of a command line with a header, whose value is a secret whatever its name."""
    return [] if job.headers else list(masked_typed(typed))


def _announcements(setup: Setup, options: StudyOptions) -> Iterator[str]:
    from tuner._study.forecast import forecast

    job, space, scenario = setup.job, setup.space, scenario_of(setup.job)
    _, how_long = forecast(job, space, options.trials, options.timeout)
    what = f"Tuning {scenario.describe()} on {space.context.hardware.describe()}. {how_long}"
    runs = 2 * expected_launches(options.trials or DEFAULT_TRIALS)
    yield from scenario.announcements(runs, what, runs_here=setup.cluster is None)
    if masked := masked_names([*job.command, *(["--serve", job.serve] if job.serve else [])]):
        yield f"Masked, since they may be secrets: {', '.join(masked)}. They are neither stored nor exported."
    names = ", ".join(name for name in job.inherited if name not in space.axes)
    if names and INHERITED in space.axes:
        yield f"The baseline keeps your {names}; the other trials run without. To keep one in all, fix it under [env]."


def _log_to_mlflow(uri: str | None, finished: Finished) -> Iterator[StudyWarning]:
    if uri:
        from tuner._report.tracking import log_to_mlflow

        try:
            with contextlib.redirect_stdout(None), libraries_quiet():
                log_to_mlflow(uri, finished.result, finished.trials, finished.env_file)
        # Each of MLflow's stores fails in its own way, and none is worth losing the result for.
        except Exception as error:
            cause = re.sub(r"://\S*@", "://", str(error).partition("\n")[0])[:200]
            text = f"The study could not be logged to MLflow: {cause}"
            yield StudyWarning(WarningKind.NOT_LOGGED, text)
