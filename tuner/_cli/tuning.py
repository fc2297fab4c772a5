"""Runs a study from the command line."""

import contextlib
import fcntl
import importlib.util
import math
import re
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tuner._cli.console import notice, show, show_json
from tuner._cli.dry_run import dry_run
from tuner._cli.options import DEFAULT_STORAGE
from tuner._cli.progress import ProgressView
from tuner._cli.work import Options, default_name, read_work, space_for
from tuner._core.errors import InputError, TuneError
from tuner._deploy.deployment import deployment_of
from tuner._deploy.formats import FORMATS
from tuner._host.cpu_lock import CpuLock
from tuner._host.detect import detect
from tuner._measure.cluster.coordinator import ClusterMeasurer
from tuner._measure.host import survey
from tuner._measure.interface import Measurer
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._report import summary
from tuner._results.result import Limits, Result, Trial
from tuner._space.space import INHERITED, Space
from tuner._space.values import render
from tuner._storage.files import study_folder, write_atomically
from tuner._study.experiment import Experiment

# Kept back from --timeout for start-up and for writing the results.
_WRAP_UP_SECONDS = 2.0


def tune(options: Options, command: tuple[str, ...]) -> None:
    began = time.monotonic()
    job, spec = read_work(options, command)
    name = options["study"] or default_name(job)
    if options["sysroot"] and not options["dry_run"]:
        raise InputError("--sysroot needs --dry-run: trials run only on the real machine.")
    if options["mlflow"] and not importlib.util.find_spec("mlflow"):
        raise InputError("--mlflow needs MLflow.\nInstall the [mlflow] extra.")
    with contextlib.ExitStack() as stack:
        measurer: Measurer
        if options["scheduler"]:
            measurer = cluster = stack.enter_context(
                contextlib.closing(ClusterMeasurer(options["scheduler"], job, name, notice))
            )
            host = cluster.admit_workers()
        else:
            host = survey(job)
        if options["sysroot"]:
            host = replace(host, hardware=detect(options["sysroot"]), software=replace(host.software, dtypes=None))
        space = space_for(job, spec, host)
        if options["dry_run"]:
            dry_run(job, space, options["trials"], as_json=options["as_json"])
            return
        if not options["scheduler"]:
            waiting = time.monotonic()
            stack.enter_context(
                contextlib.closing(CpuLock(host.hardware.cpus, f"study {name}", notice if options["wait"] else None))
            )
            began += time.monotonic() - waiting
            measurer = stack.enter_context(contextlib.closing(LocalMeasurer(job, host)))

        # Optuna takes a second to import, which a mistake in the options should not have to wait for.
        from tuner._report import dashboard
        from tuner._storage.database import Database
        from tuner._storage.identity import identity_of
        from tuner._storage.store import Store
        from tuner._study.phases import run_study

        deadline = began + (options["timeout"] or math.inf) - _WRAP_UP_SECONDS
        view = stack.enter_context(contextlib.closing(ProgressView(deadline)))
        view.baseline = space.baseline
        limits = Limits(options["max_p99"], options["max_memory"] and int(options["max_memory"]))
        database = Database(options["storage"], create=True, notify=view.notice)
        stack.enter_context(_only_controller_of(name))
        store = Store.open(database, name)
        store.attach_log = dashboard.attach_log
        store.begin(job, space, identity_of(job, host, space, limits), time.time())
        for line in _announcements(job, space):
            view.notice(line)
        experiment = Experiment(job, measurer, limits, view, deadline)
        try:
            result = run_study(experiment, space, store, host, total=options["trials"], seed=options["seed"])
        except (TuneError, KeyboardInterrupt):
            measurer.close()
            database.patient = False
            with contextlib.suppress(TuneError):
                store.clear_running()
            raise
        env_file, trials = _export(result), store.trials()
        dashboard.publish(store, result, trials, env_file)
    result = replace(result, warnings=(*result.warnings, *_late_warnings(options["mlflow"], result, trials, env_file)))
    if options["as_json"]:
        show_json(summary.as_json(result, trials, env_file))
    else:
        storage = "" if options["storage"] == DEFAULT_STORAGE else f" --storage {shlex.quote(database.shown)}"
        show(summary.screen(result, trials, env_file, storage))


@contextlib.contextmanager
def _only_controller_of(name: str) -> Iterator[None]:
    folder = study_folder(name)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TuneError(
                f"study {name} is being run by another process.\nUse --study NAME for a second one."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield


def _announcements(job: Job, space: Space) -> Iterator[str]:
    yield f"Tuning {job.describe()} on {space.context.hardware.describe()}."
    if job.mode == "steps" and not job.one_at_a_time:
        yield (
            "The script will be run many times, two copies at once, and stopped once it has been measured. "
            "If copies would clash (ports, checkpoints), pass --one-at-a-time."
        )
    elif job.command:
        yield "The command will be run many times, one run at a time."
    for out in space.left_out:
        yield f"Left out {out.name}={','.join(map(render, out.values))}: {out.reason}."
    if INHERITED in space.axes:
        names = ", ".join(name for name in job.inherited if name not in space.axes)
        yield f"The baseline keeps your {names}; the other trials run without. To keep one in all, fix it under [env]."


def _export(result: Result) -> Path:
    folder = study_folder(result.study)
    write_atomically(folder / "best.env", FORMATS["env"](result))
    write_atomically(folder / "launch.sh", FORMATS["sh"](result), executable=True)
    return folder / "best.env"


def _late_warnings(mlflow: str | None, result: Result, trials: list[Trial], env_file: Path) -> Iterator[str]:
    yield from deployment_of(result).warnings()
    if mlflow:
        from tuner._report.tracking import log_to_mlflow

        try:
            with contextlib.redirect_stdout(None):
                log_to_mlflow(mlflow, result, trials, env_file)
        # Each of MLflow's stores fails in its own way, and none is worth losing the result for.
        except Exception as error:
            cause = re.sub(r"://\S*@", "://", str(error).partition("\n")[0])[:200]
            yield f"MLflow could not be reached, so the study was not logged there: {cause}"
