"""The part of a cluster study that lives in a Dask worker."""

import os
import shutil
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

from tuner._core.errors import TuneError
from tuner._host.cpu_lock import CpuLock
from tuner._host.host import Host
from tuner._measure.interface import Measurement, Request
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.process.launch import Launch
from tuner._measure.scenarios import scenario_of

# A coordinator that was killed says no goodbye. Without its heartbeat, the resident baseline and the CPUs are let go.
HEARTBEAT_SECONDS = 2.0
ABANDONED_SECONDS = 30.0
BUSY = "it is serving another study"


class _Assignment:
    """What this worker holds for one study: its CPUs, its measurer and a scratch folder."""

    def __init__(self, job: Job, holder: str) -> None:
        self.scratch = tempfile.mkdtemp(prefix="tune-")
        self.heartbeat, self.busy = threading.Event(), threading.Lock()
        try:
            job = _localised(job, Path(self.scratch))
            self.host = scenario_of(job).survey()
            self.cpu_lock = CpuLock(self.host.hardware.cpus, holder)
        except TuneError:
            shutil.rmtree(self.scratch)
            raise
        self.measurer = LocalMeasurer(job, self.host)


_assignments: dict[str, _Assignment] = {}


def _localised(job: Job, scratch: Path) -> Job:
    """Paths are the coordinator's. Where this host does not share them, use its own interpreter and a copy."""
    file = job.file
    source = (job.source or "").encode(errors="surrogateescape")
    if file and not (os.path.isfile(file) and Path(file).read_bytes() == source):
        file = str(scratch / os.path.basename(file))
        Path(file).write_bytes(source)
    python = job.python if shutil.which(job.python) else sys.executable
    return replace(job, file=file, python=python, folder=job.folder if os.path.isdir(job.folder) else str(scratch))


def join(token: str, job: Job, holder: str) -> Host | str:
    """This worker's host, or why it cannot take part."""
    if _assignments.keys() - {token}:
        return BUSY
    try:
        assignment = _assignments[token] = _assignments.get(token) or _Assignment(job, holder)
    except TuneError as error:
        return str(error).partition("\n")[0]
    threading.Thread(target=_release_when_abandoned, args=(token, assignment), daemon=True).start()
    return assignment.host


def measure(token: str, request: Request) -> Measurement | None:
    """None if the worker has restarted since it joined."""
    if (assignment := _assignments.get(token)) is None:
        return None
    with assignment.busy:
        return assignment.measurer.measure(request)


def beat(token: str) -> None:
    if assignment := _assignments.get(token):
        assignment.heartbeat.set()


def release(token: str) -> None:
    if assignment := _assignments.pop(token, None):
        Launch.abort_all()
        with assignment.busy:
            assignment.measurer.close()
        assignment.cpu_lock.close()
        shutil.rmtree(assignment.scratch, ignore_errors=True)


def _release_when_abandoned(token: str, assignment: _Assignment) -> None:
    while assignment.heartbeat.wait(ABANDONED_SECONDS):
        assignment.heartbeat.clear()
    release(token)
