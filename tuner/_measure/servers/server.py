"""One launch of a server: it is waited for, warmed, asked for its proof, and loaded."""

import contextlib
import itertools
import signal
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

import psutil

from tuner._core.failures import Cause, Failed
from tuner._core.warnings import StudyWarning
from tuner._measure.process.outside import OutsideEvidence
from tuner._measure.scripts.program_run import ProgramRun
from tuner._measure.servers.address import PORT, listeners_on, parse_headers, port_for, ports_of
from tuner._measure.servers.client import COMPARED, Client, Reply, Window
from tuner._measure.servers.requests_file import Body
from tuner._measure.steps.proving import proofs_of, warnings_from
from tuner._measure.steps.run import Setup
from tuner._space.plan import LaunchPlan
from tuner._space.proof import Proof
from tuner._worker.protocol import FORWARD, Brief, Hold, Prove

_POLL_SECONDS = 0.1
# How long a server that listens may answer with an error while it loads its model: with 503, and with any other.
_UNAVAILABLE_SECONDS = 60.0
_FAILING_SECONDS = 5.0
# Each instance gets about this many requests in a pass of the warm-up, however few bodies there are.
_WARM_REQUESTS = 16
_MOST_WARM_PASSES = 6
# The warm-up is over when a pass is no longer this much quicker than the one before.
_SETTLED = 1.25
_PROOF_ROUNDS = 30
_HOLDING_ROUNDS = 10
_HOLDING_SECONDS = 0.5
_LOADED = "under load"
# A warm server that is silent for this long has hung.
_SILENT_SECONDS = 120.0
# Intel's OpenMP threads spin for 0.2 s by default. What still takes this share of a CPU after that spins for ever.
_SPIN_SECONDS = 0.25
_SPINNING_SHARE = 0.2


class Server:
    def __init__(
        self, setup: Setup, plan: LaunchPlan, bodies: Sequence[Body], *, is_first: bool = False, watches: bool = False
    ) -> None:
        url = str(setup.job.serve)
        self.plan, self._bodies, self._port = plan, bodies, port_for(url)
        if listeners_on(self._port):
            detail = f"port {self._port} is already taken, and tune loads only a server that it has started itself"
            raise Failed(Cause.INPUT, f"{detail}.\nStop that program, or write {{port}} in --serve and in the command")
        with_port = replace(plan, placeholders=plan.placeholders | {"port": str(self._port)})
        brief = Brief(None if is_first else FORWARD, ends_with_proof=not watches, watches=watches)
        self.run = ProgramRun(setup, with_port, brief, float("inf"), keeps=is_first)
        self.launch, self.instances = self.run.launch, len(self.run.launch.instances)
        # The end of the start-up's time, and later of the measurement's.
        self.deadline = float("inf")
        # Those that have not been compared yet.
        self.replies: list[Reply] = []
        self._outside, self._spins, self._doing = OutsideEvidence(plan, self.launch), False, "before it answered"
        headers = parse_headers(setup.job.headers)
        self._client = Client(url.replace(PORT, str(self._port)), bodies, headers, self._watch)

    def await_answer(self) -> None:
        while len(owners := self._own_listeners()) < self.instances:
            if time.monotonic() > self.deadline:
                who = f"only {len(owners)} of its instances were" if owners else "it was not"
                raise self.launch.failed(Cause.TIMEOUT, f"{who} listening on port {self._port} after {self._age()}")
            self._wait(_POLL_SECONDS)
        since = time.monotonic()
        while not (reply := self.in_turn([0], 1).replies[0]).is_good:
            patience = _UNAVAILABLE_SECONDS if reply.status == 503 else _FAILING_SECONDS
            if time.monotonic() > min(self.deadline, since + patience) or 300 <= (reply.status or 0) < 500:
                raise self._refused(reply)
            self._wait(_POLL_SECONDS)

    def warm_up(self) -> None:
        self._doing, previous = "while it was warmed up", 0.0
        count = min(len(self._bodies), COMPARED)
        for _ in range(_MOST_WARM_PASSES):
            bodies = itertools.islice(itertools.cycle(range(count)), max(count, _WARM_REQUESTS * self.instances))
            window = self.in_turn(bodies, self.instances)
            unanswered = set(range(count)) - {reply.body for reply in self.replies if reply.is_good}
            if 0 < previous < _SETTLED * window.seconds and not unanswered:
                break
            previous = window.seconds
        if unanswered:
            raise self._refused(next(reply for reply in window.replies if reply.body in unanswered))
        self._require_one_shared_port()
        self._doing = _LOADED

    def prove(self) -> tuple[Proof | None, dict[str, str], tuple[StudyWarning, ...]]:
        """A server that runs no torch model is seen only from outside."""
        processes = self.run.processes.values()
        self._watch()
        self.run.order(Prove(trace_step=False, survey_model=True))
        for _ in range(_PROOF_ROUNDS if processes else 0):
            self.in_turn(range(2 * len(processes)), len(processes))
            self._wait(_POLL_SECONDS / 2)
            if all(process.report for process in processes):
                break
        self.launch.look()
        self._spins = self._is_spinning()
        proofs = proofs_of(self.run)
        if self.plan.changes_model and len({instance for instance, _ in proofs}) < self.instances:
            raise self.launch.failed(Cause.MISMATCH, "it showed no model that the settings were applied to")
        applied = proofs[0][1].summary() if proofs else self._outside.checked()
        return proofs[0][1] if proofs else None, applied, warnings_from(self.launch, self.plan, proofs)

    def keep_busy(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        self.in_turn(itertools.takewhile(lambda _: time.monotonic() < until, itertools.count()), self.instances)

    def hold(self) -> None:
        """It hears of the order in a call of its model, and that request is never answered."""
        self.run.order(Hold())
        for _ in range(_HOLDING_ROUNDS if self.run.processes else 0):
            self._wait(_POLL_SECONDS)
            self._client.in_turn([0], 1, _HOLDING_SECONDS)
            if self.run.wait(lambda: self.run.is_held, time.monotonic() + _POLL_SECONDS):
                break

    def in_turn(self, bodies: Iterable[int], callers: int) -> Window:
        # Preparing a model can hold a request up for minutes, which the start-up's deadline bounds.
        timeout = _SILENT_SECONDS if self._doing == _LOADED else self.deadline - time.monotonic() + _SILENT_SECONDS
        window = self._kept(self._client.in_turn(bodies, callers, timeout))
        if any(reply.latency >= timeout for reply in window.replies):
            raise self.launch.failed(Cause.SLOW, f"{self._doing}, it left a request unanswered for {timeout:.0f} s")
        return window

    def open_loop(self, due: Sequence[float], timeout: float, late_after: float) -> Window:
        window = self._kept(self._client.open_loop(due, timeout, late_after))
        if any(reply.status is None for reply in window.replies):
            # It may still be working on requests that were given up.
            self.in_turn(range(2 * self.instances), self.instances)
        return window

    def rest(self) -> None:
        """Stopping a server makes gunicorn take its workers for hung, so only one that spins is stopped."""
        if self._spins:
            self.launch.signal(signal.SIGSTOP)

    def wake(self) -> None:
        self.launch.signal(signal.SIGCONT)

    def close(self) -> None:
        self.run.close()

    def _kept(self, window: Window) -> Window:
        # A server that has died is seen to exit a moment after its connections fail.
        self._wait(_POLL_SECONDS * any(reply.status is None for reply in window.replies))
        self.launch.look()
        self.replies += window.replies
        return window

    def _require_one_shared_port(self) -> None:
        """On a second port, such as one for metrics, each connection would reach only one of the instances."""
        ports = ports_of(self.launch.processes) if self.instances > 1 else []
        if shared := [port for port in ports if port != self._port and ports.count(port) > 1]:
            detail = f"it also listens on the fixed port {shared[0]}, so it can run as one instance only"
            raise self.launch.failed(Cause.UNFIT, detail)

    def _own_listeners(self) -> list[int | None]:
        owners = listeners_on(self._port)
        self.launch.look()
        if not set(owners) <= self.launch.processes.keys():
            self._wait(_POLL_SECONDS)
            detail = f"port {self._port} was taken by a process that the command did not start, so nothing was sent"
            raise self.launch.failed(Cause.START, detail)
        return owners

    def _wait(self, seconds: float) -> None:
        time.sleep(seconds)
        self._look_for_exit()

    def _watch(self) -> None:
        self._look_for_exit()
        if time.monotonic() > self.deadline:
            raise self.launch.failed(Cause.TIMEOUT, f"its time ran out {self._doing}, after {self._age()}")

    def _look_for_exit(self) -> None:
        try:
            self.launch.drain()
        except Failed as failed:
            if self.launch.exits:
                failed.failure = replace(failed.failure, detail=f"{self._doing}, {failed.failure.detail}")
            raise
        if self.launch.exits:
            raise self.launch.failed(Cause.CRASH, f"{self._doing}, it exited. A server must stay in the foreground")

    def _refused(self, reply: Reply) -> Failed:
        line = self._bodies[reply.body].line
        what = f"the request on line {line}" if line else "a GET request (--requests gives bodies to POST)"
        said = f"status {reply.status} {reply.content[:200].decode(errors='replace')!r}" if reply.status else "no reply"
        return self.launch.failed(Cause.REFUSED, f"it refused {what}, with {said}")

    def _is_spinning(self) -> bool:
        def cpu_seconds() -> float:
            time.sleep(_SPIN_SECONDS)
            with contextlib.suppress(psutil.Error):
                return float(sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self.launch.processes))
            return 0.0

        before = cpu_seconds()
        return cpu_seconds() - before > _SPINNING_SHARE * _SPIN_SECONDS

    def _age(self) -> str:
        return f"{time.monotonic() - self.launch.started_at:.0f} s"
