"""Measures on Dask workers: one trial at a time on each, beside that worker's own baseline."""

import contextlib
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from tuner._core.errors import InputError, TuneError
from tuner._core.failures import Cause, Failure
from tuner._host.host import Host, differences
from tuner._measure.cluster import worker as remote
from tuner._measure.interface import Measurement, Request
from tuner._measure.job import Job

# A scheduler that is up answers well within this.
_CONNECT_SECONDS = 15
# A batch queue may need this long to start a worker.
_WORKER_SECONDS = 120
# A trial that has taken this many workers with it is probably what kills them.
_MOST_ATTEMPTS = 3


class ClusterMeasurer:
    def __init__(self, address: str, job: Job, study: str, notify: Callable[[str], None]) -> None:
        try:
            import distributed
        except ImportError as error:
            raise InputError("--scheduler needs Dask.\nInstall the [cluster] extra.") from error
        try:
            self._client: Any = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise TuneError(f"the Dask scheduler at {address} cannot be reached: {error}") from error
        self._job, self._holder, self._notify = job, f"study {study}", notify
        self._token = uuid.uuid4().hex
        self._changed = threading.Condition()
        self._seen: set[str] = set()
        self._busy: set[str] = set()
        self._members: set[str] = set()
        self._idle: list[str] = []
        self._closed = threading.Event()
        self._host: Host | None = None
        threading.Thread(target=self._beat, daemon=True).start()

    @property
    def slots(self) -> int:
        return max(1, len(self._members))

    @property
    def screened_at_once(self) -> int:
        return self.slots

    def admit_workers(self) -> Host:
        """The kind of host that most workers are. Workers that come later join if they are the same."""
        deadline = time.monotonic() + _WORKER_SECONDS
        if not self._client.nthreads():
            self._notify("Waiting for a Dask worker.")
        while not self._client.nthreads() and time.monotonic() < deadline:
            time.sleep(0.5)
        self._admit_newcomers()
        # The workers of a coordinator that was killed take a while to notice.
        deadline = time.monotonic() + remote.ABANDONED_SECONDS + _CONNECT_SECONDS
        while self._host is None and self._busy and time.monotonic() < deadline:
            time.sleep(1)
            self._admit_newcomers()
        if self._host is None:
            raise TuneError("no Dask worker can run trials.\nStart one with: dask worker ADDRESS --nthreads 1")
        threading.Thread(target=self._watch, daemon=True).start()
        return self._host

    def measure(self, request: Request) -> Measurement:
        for _ in range(_MOST_ATTEMPTS):
            worker = self._take_worker()
            if (measurement := self._measure_on(worker, request)) is not None:
                with self._changed:
                    self._idle.append(worker)
                    self._changed.notify()
                return replace(measurement, host=f"{measurement.host} {worker}")
            self._drop(worker)
            if not self._closed.is_set():
                self._notify(f"Worker {worker} was lost. Its trial is tried elsewhere.")
        return Measurement(failure=Failure(Cause.LOST, f"{_MOST_ATTEMPTS} workers were lost while running it"))

    def screen(self, requests: Sequence[Request]) -> list[Measurement]:
        """Each worker watches a run of its own before it screens."""
        with ThreadPoolExecutor(self.slots) as pool:
            return list(pool.map(self.measure, requests))

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            with contextlib.suppress(OSError, RuntimeError, CancelledError):
                self._client.run(remote.release, self._token, on_error="ignore", callback_timeout=_CONNECT_SECONDS)
            self._client.close()

    def _drop(self, worker: str) -> None:
        """If it comes back under the same address, it joins as a newcomer does."""
        self._members.discard(worker)
        self._seen.discard(worker)

    def _submit(self, worker: str, function: Callable[..., Any], *arguments: Any) -> Any:
        # Without pure=False, Dask would answer a repeated measurement from the first one.
        return self._client.submit(function, self._token, *arguments, workers=[worker], pure=False)

    def _result(self, worker: str, future: Any) -> Any:
        """None if the worker is lost: a task that is tied to it would wait for ever."""
        while not self._closed.is_set():
            try:
                return future.result(timeout=1)
            except TimeoutError:
                if worker not in self._workers():
                    future.cancel()
                    break
            except TuneError:
                raise
            # Dask has many ways to say that a worker or the scheduler is gone.
            except (Exception, CancelledError) as error:
                self._notify(f"Worker {worker}: {type(error).__name__}: {error}")
                break
        return None

    def _measure_on(self, worker: str, request: Request) -> Measurement | None:
        try:
            future = self._submit(worker, remote.measure, request)
        except Exception as error:
            raise TuneError(f"the Dask scheduler was lost: {error}\nThe same command resumes the study.") from error
        measurement: Measurement | None = self._result(worker, future)
        return measurement

    def _workers(self) -> set[str]:
        try:
            return set(self._client.nthreads())
        except (OSError, AttributeError, RuntimeError, CancelledError):
            return set()

    def _take_worker(self) -> str:
        deadline = time.monotonic() + _WORKER_SECONDS
        while not self._closed.is_set() and time.monotonic() < deadline:
            with self._changed:
                worker = self._idle.pop(0) if self._changed.wait_for(lambda: self._idle, 1) else None
            if worker is not None:
                if worker in self._workers():
                    return worker
                self._drop(worker)
            if self._members:
                deadline = time.monotonic() + _WORKER_SECONDS
        raise TuneError("no Dask worker is left.\nStart one; the same command resumes the study.")

    def _admit_newcomers(self) -> None:
        newcomers = sorted(self._workers() - self._seen)
        self._seen.update(newcomers)
        futures = {worker: self._submit(worker, remote.join, self._job, self._holder) for worker in newcomers}
        answers = {worker: self._result(worker, future) for worker, future in futures.items()}
        hosts = [answer for answer in answers.values() if isinstance(answer, Host)]
        if self._host is None and hosts:
            kinds = Counter(str(_kind(host)) for host in hosts)
            self._host = max(hosts, key=lambda host: kinds[str(_kind(host))])
        for worker, answer in answers.items():
            if self._host and isinstance(answer, Host):
                answer = "; ".join(differences(_kind(self._host), _kind(answer), "in the study", "there"))
            if answer == remote.BUSY:
                self._seen.discard(worker)
                if worker not in self._busy:
                    self._notify(f"Worker {worker} is serving another study, and joins when it is free.")
                self._busy.add(worker)
            elif answer == "":
                with self._changed:
                    self._members.add(worker)
                    self._idle.append(worker)
                    self._changed.notify()
            else:
                self._notify(f"Worker {worker} is left out: {answer or 'it gave no answer'}")
                self._client.run(remote.release, self._token, workers=[worker], on_error="ignore")

    def _watch(self) -> None:
        while not self._closed.wait(remote.HEARTBEAT_SECONDS):
            # A lost scheduler is reported by the next measurement.
            with contextlib.suppress(Exception, CancelledError):
                self._admit_newcomers()

    def _beat(self) -> None:
        while not self._closed.wait(remote.HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception, CancelledError):
                self._client.run(remote.beat, self._token, on_error="ignore", callback_timeout=_CONNECT_SECONDS)


def _kind(host: Host) -> dict[str, str]:
    return host.identity() | {"libraries": " ".join(sorted(host.software.libraries)) or "none"}
