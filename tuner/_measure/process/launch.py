"""One launch of a plan: its processes, their output and their exits."""

import contextlib
import fcntl
import logging
import os
import re
import selectors
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from tuner._core.failures import Cause, Failed
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.host import Host
from tuner._host.memory_use import MemoryUse
from tuner._measure import int8_models
from tuner._measure.process.memory_guard import MemoryGuard
from tuner._measure.process.output import Output
from tuner._measure.process.protocol import CannotStart, Exit, MemoryUnbound, Process, Start, Started, Unprotected
from tuner._measure.scenario import Scenario
from tuner._protection.kept import Keeps
from tuner._protection.waiting import Idleness
from tuner._runtime.base.linux import descendants
from tuner._runtime.base.messages import decode
from tuner._runtime.options import STATUS
from tuner._space.environment import overlay, without_tuning
from tuner._space.plan import LaunchPlan, instances_of, shared_environment
from tuner._space.values import describe
from tuner._worker.bootstrap import module_command

_log = logging.getLogger(__name__)
# A large pipe lets a talkative program go on while the controller sleeps.
_PIPE_BYTES = 1 << 20
# Seconds until a launch is first looked at: by then it has loaded its libraries.
_FIRST_LOOK = 0.1
# The most seconds between two looks, unless looking takes long.
_SLOWEST_LOOK = 2.0
# Looking may take this share of a CPU from the trial.
_LOOKING_SHARE = 1 / 300
# Under a limit on memory: a process's peak stays on record, so each need only be seen once before it ends.
_WATCHFUL_LOOK = 0.025
_WATCHFUL_SHARE = 1 / 10
UNBOUND = StudyWarning(
    WarningKind.MEMORY_UNBOUND, "Memory binding was denied: the CPUs were pinned, but memory is unbound."
)


class Launch:
    """The instances of a plan, under a supervisor that ends them when this is closed."""

    _open: ClassVar["weakref.WeakSet[Launch]"] = weakref.WeakSet()
    _guard: ClassVar[MemoryGuard] = MemoryGuard()

    def __init__(
        self,
        scenario: Scenario,
        host: Host,
        plan: LaunchPlan,
        argv: Sequence[str],
        extra: Sequence[Mapping[str, str]] = (),
        *,
        channels: Sequence[str] = (),
        keeps: Keeps = "caches",
    ) -> None:
        """`extra` holds more variables for each instance. See `Protection.rules` for the rest."""
        job, self._protection = scenario.job, scenario.protection
        rules, self._idleness = self._protection.rules(plan, argv, channels, keeps), Idleness()
        self.instances = instances_of(plan, host.hardware, host.software.libraries)
        self.outputs = [Output(job.metric) for _ in self.instances]
        self.exits: dict[int, Exit] = {}
        self.memory_room, self.memory_bound = float("inf"), True
        self.host_cpus = host.hardware.cpus
        self.started_at = time.monotonic()
        # Once their protection has been set up.
        self.executed_at = self.started_at
        self.processes: dict[int, int] = {}
        self.on_look: Callable[[], None] = lambda: None
        self._slowest_look = _WATCHFUL_LOOK if job.watches_memory else _SLOWEST_LOOK
        self._looking_share = _WATCHFUL_SHARE if job.watches_memory else _LOOKING_SHARE
        self._memory_use = MemoryUse(self._looking_share)
        self._look_at = self.started_at + _FIRST_LOOK
        self._selector = selectors.DefaultSelector()
        self._events = b""
        self._pipes: list[int] = []
        shared = shared_environment(plan, overlay(without_tuning(os.environ), job.inherited))
        # That file is production's.
        shared.pop(STATUS, None)
        processes = []
        for index, instance in enumerate(self.instances):
            env = overlay(overlay(shared, instance.env), extra[index] if extra else {})
            env = overlay(env, self._protection.variables | int8_models.variables_for(job, plan))
            output = self._open_pipe(self.outputs[index])
            processes.append(Process(list(argv), env, list(instance.cpus), instance.numa_node, output))
        _log.debug("starting %d instance(s) with %s", len(processes), describe(plan.settings) or "no settings")
        self._supervisor = subprocess.Popen(
            module_command(sys.executable, "tuner._measure.process.supervisor", "-I", "-S"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=without_tuning(os.environ),
            pass_fds=[process.output for process in processes],
            start_new_session=True,
        )
        for process in processes:
            os.close(process.output)
        assert self._supervisor.stdin and self._supervisor.stdout
        self._supervisor.stdin.write(Start(processes, job.folder, rules).encode())
        self._supervisor.stdin.flush()
        self.watch(self._supervisor.stdout.fileno(), self._read_events)
        self._open.add(self)
        self._guard.add(self._supervisor)

    @classmethod
    def abort_all(cls) -> None:
        """End every launch of this process, from another thread. Whoever waits for one sees it fail."""
        for launch in list(cls._open):
            launch._supervisor.terminate()

    @property
    def is_open(self) -> bool:
        return self._supervisor.returncode is None

    @property
    def memory(self) -> int | None:
        """The most that its processes have used together, if that could be read."""
        return self._memory_use.peak

    def watch(self, descriptor: int, on_readable: Callable[[int], None]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def wait(self, done: Callable[[], bool], deadline: Callable[[], float], *, look: bool = True) -> bool:
        """Sleep until `done`, draining output meanwhile. False at the deadline. `look` also watches memory."""
        while not done():
            now = time.monotonic()
            if now >= deadline():
                return False
            if look and now >= self._look_at:
                self.look(may_take_long=False)
            for key, _ in self._selector.select(min(deadline(), self._look_at if look else now + 60) - now):
                key.data(key.fd)
        return True

    def drain(self) -> None:
        """Take in what has already been written."""
        while ready := self._selector.select(0):
            for key, _ in ready:
                key.data(key.fd)

    def find_processes(self) -> None:
        self.processes = descendants(self._supervisor.pid)

    def look(self, *, may_take_long: bool = True) -> None:
        """Find the launch's processes and their memory. It reads all of /proc, so it is done seldom."""
        use = self._memory_use
        now, walked = time.monotonic(), use.seconds_walked
        self.find_processes()
        use.look(self.processes, may_take_long=may_take_long)
        self.on_look()
        # Walks are paced on their own, so that a long one hides no burst afterwards.
        seconds = time.monotonic() - now - (use.seconds_walked - walked)
        self._look_at = now + max(min(self._slowest_look, (now - self.started_at) / 2), seconds / self._looking_share)
        if use.held is not None and use.held > self.memory_room:
            raise self.failed(Cause.MEMORY, f"it took {use.held >> 20} MB, more than is free here")
        is_idle = self._protection.is_active and self._idleness.is_idle(self.processes)
        if is_idle and (problem := self._protection.why_idle(self.processes)):
            raise self.failed(*problem)

    def signal(self, number: signal.Signals) -> dict[int, float]:
        """When each process group was signalled: one that wakes can hold us up before we reach the next."""
        self._idleness.reset()
        moments = {}
        for group in set(self.processes.values()):
            moments[group] = time.monotonic()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)
        return moments

    def close(self) -> None:
        assert self._supervisor.stdin and self._supervisor.stdout
        if self._supervisor.stdout.closed:
            return
        self._guard.remove(self._supervisor)
        with contextlib.suppress(BrokenPipeError):
            self._supervisor.stdin.close()
        for line in (self._events + self._supervisor.stdout.read()).split(b"\n")[:-1]:
            self._protection.note(decode(line))
        if self._supervisor.wait() == -signal.SIGKILL:
            self.signal(signal.SIGKILL)
        for pipe, output in zip(self._pipes, self.outputs, strict=True):
            with contextlib.suppress(BlockingIOError):
                while data := os.read(pipe, _PIPE_BYTES):
                    output.feed(data)
            os.close(pipe)
        self._supervisor.stdout.close()
        self._selector.close()
        self.processes = {}

    def log(self) -> str:
        if len(self.outputs) == 1:
            return self.outputs[0].text()
        return "".join(f"--- instance {index}\n{output.text()}" for index, output in enumerate(self.outputs))

    def failed(self, cause: Cause, detail: str) -> Failed:
        self.close()
        if self._supervisor in self._guard.stopped:
            cause, detail = Cause.MEMORY, "it was stopped, since the memory that is free here was running out"
        return Failed(cause, detail, self.log())

    def _open_pipe(self, output: Output) -> int:
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        with contextlib.suppress(OSError):
            fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

        def drain(descriptor: int) -> None:
            if data := os.read(descriptor, _PIPE_BYTES):
                output.feed(data)
            else:
                self.unwatch(descriptor)

        self._pipes.append(reader)
        self.watch(reader, drain)
        return writer

    def _read_events(self, descriptor: int) -> None:
        data = os.read(descriptor, 65536)
        if not data:
            raise self.failed(Cause.KILLED, "its parent process was killed, most likely for lack of memory")
        *lines, self._events = (self._events + data).split(b"\n")
        for event in map(decode, lines):
            if isinstance(event, CannotStart):
                raise self.failed(Cause.START, event.detail)
            if isinstance(event, Unprotected):
                raise self.failed(Cause.INPUT, event.detail)
            if problem := self._protection.note(event):
                raise self.failed(*problem)
            self.memory_bound &= not isinstance(event, MemoryUnbound)
            if isinstance(event, Started):
                self.executed_at = event.at
            if isinstance(event, Exit):
                self.exits[event.instance] = event
                self._memory_use.note_ends([end.peak_memory for end in self.exits.values()])
                if event.code:
                    self.close()
                    raise self.failed(*_diagnosis(event.code, self.outputs[event.instance].text()))


def _diagnosis(code: int, output: str) -> tuple[Cause, str]:
    if "OMP: Error #15" in output:
        return Cause.OPENMP, "it loaded a second OpenMP runtime and aborted"
    if code in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return Cause.MEMORY, "it was killed with SIGKILL, most likely for lack of memory"
    if re.search("MemoryError|can't allocate memory|std::bad_alloc", output[-2000:]):
        return Cause.MEMORY, "it ran out of memory"
    if code < 0:
        return Cause.CRASH, f"it died of signal {-code} ({signal.strsignal(-code)})"
    last_line = output.strip().rpartition("\n")[2][:300]
    return Cause.CRASH, f"it exited with code {code}{f': {last_line}' if last_line else ''}"
