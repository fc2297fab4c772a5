"""One launch of a hooked program, and all that its processes have reported."""

import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tuner._core.failures import Cause
from tuner._core.messages import Message
from tuner._core.tolerance import TOLERANCE
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.process.launch import Launch
from tuner._measure.scenario import Scenario
from tuner._measure.scripts.timeline import Timeline, warm_laps
from tuner._measure.steps.channels import Channels
from tuner._space.layout import place
from tuner._space.placeholders import fill
from tuner._space.plan import LaunchPlan, rank_variables
from tuner._worker.bootstrap import SITE_FOLDER
from tuner._worker.hook.protocol import TRIAL, Brief, Go, Lap, Progress, Report, Tally
from tuner._worker.options import HOOK
from tuner._worker.protocol import GaveUp, Profiled

_NO_STEPS = (
    "it ended without an optimizer step or a forward call of a torch.nn.Module.\n"
    "--steps needs a Python that reads PYTHONPATH (no -I, -E or -S). For other programs use --metric or wall time"
)
# How often a condition that depends on the clock is looked at.
_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class Setup:
    """What all the runs of a program share."""

    scenario: Scenario
    host: Host
    memory_room: float

    @property
    def job(self) -> Job:
        return self.scenario.job


@dataclass
class Process:
    instance: int
    progress: Progress
    laps: list[Lap] = field(default_factory=list)
    report: Report | None = None
    is_waiting: bool = False


class Run:
    def __init__(self, setup: Setup, plan: LaunchPlan, brief: Brief, deadline: float, *, keeps: bool = False) -> None:
        """With `keeps`, the new files that it leaves are there for later runs."""
        job = setup.job
        self.plan, self.brief, self.deadline = plan, brief, deadline
        self.processes: dict[int, Process] = {}
        self.operators: dict[str, float] | None = None
        # Workers that were changed must use up what they read ahead before anything is timed.
        self.extra_warm_steps = 0
        count = len(place(plan.layout, setup.host.hardware))
        self.replicas = 1 if plan.data_parallel else count
        self._channels = Channels(count, self._on_message)
        variables = {"PYTHONPATH": SITE_FOLDER, TRIAL: brief.encode().decode().strip()}
        variables |= {HOOK: SITE_FOLDER} if plan.hooked else {}
        variables |= {TOLERANCE: str(job.tolerance)} if job.tolerance is not None and TOLERANCE not in plan.env else {}
        # A data-parallel program asks for its rank even when it is alone.
        variables |= rank_variables(0, 1) if job.data_parallel and not plan.data_parallel else {}
        argv = fill(job.command, plan.placeholders)
        extra = [own | variables for own in self._channels.variables]
        meeting = replace(plan, data_parallel=job.data_parallel) if count == 1 else plan
        self.launch = Launch(
            setup.scenario,
            setup.host,
            meeting,
            argv,
            extra,
            channels=[self._channels.folder],
            keeps="all" if keeps else "nothing",
        )
        self.launch.memory_room = setup.memory_room
        self._channels.listen(self.launch)

    @property
    def has_ended(self) -> bool:
        return len(self.launch.exits) == len(self.launch.instances)

    @property
    def is_concurrent(self) -> bool:
        several = len({process.instance for process in self.processes.values()}) < len(self.processes)
        return several or any(process.progress.is_concurrent for process in self.processes.values())

    @property
    def trains(self) -> bool:
        return any(process.progress.trains for process in self.processes.values())

    @property
    def seconds(self) -> float:
        """From the start to the exit, or to now, without the hook's bookkeeping."""
        whole = max(end.seconds for end in self.launch.exits.values()) if self.has_ended else self._age()
        return whole - max((process.progress.overhead for process in self.processes.values()), default=0.0)

    @property
    def report(self) -> Report | None:
        """Of the first rank of the first instance."""
        found = [(each.instance, each.report.rank, each.report) for each in self.processes.values() if each.report]
        return min(found, key=lambda entry: entry[:2])[2] if found else None

    def tallies(self, kind: str) -> list[Tally]:
        return [each.progress.tallies[kind] for each in self.processes.values() if kind in each.progress.tallies]

    def steps(self, kind: str) -> int:
        return sum(tally.steps for tally in self.tallies(kind))

    def laps(self) -> list[list[Lap]]:
        return [process.laps for process in self.processes.values() if process.laps]

    def timeline(self) -> Timeline:
        return Timeline(self.laps(), self.replicas)

    def warm_up(self) -> list[list[Lap]] | None:
        """The laps of each process's warm-up, once all are over. One that has stopped stepping holds nothing up."""
        laps, extra = self.laps(), self.extra_warm_steps
        counts = [warm_laps(own, extra) for own in laps]
        if self.has_ended:
            counts = [min(count or len(own), math.ceil(len(own) / 2)) for count, own in zip(counts, laps, strict=True)]
        elif self.is_concurrent and any(counts):
            latest = max(own[0].ended for own in laps)
            counts = [n or (len(own) if own[-1].ended < latest else None) for n, own in zip(counts, laps, strict=True)]
        return [own[:count] for own, count in zip(laps, counts, strict=True)] if laps and all(counts) else None

    def wait(self, done: Callable[[], bool], until: float = math.inf, *, look: bool = True) -> bool:
        """Until `done`, the program's end or the time `until`. False at that time; the deadline fails the run."""
        launch = self.launch
        while not (done() or self.has_ended):
            now = time.monotonic()
            if now >= self.deadline:
                what = "was not done" if self.processes else "had made no step"
                raise launch.failed(Cause.TIMEOUT, f"it {what} after {self._age():.0f} s")
            if now >= until:
                return False
            tick = min(now + _TICK_SECONDS, self.deadline, until)
            launch.wait(lambda: done() or self.has_ended, lambda tick=tick: tick, look=look)  # type: ignore[misc]
        if self.has_ended:
            launch.drain()
            if not self.processes:
                raise launch.failed(Cause.NO_STEPS, _NO_STEPS)
        return True

    def is_waiting(self) -> bool:
        """Whether every instance of a paced run waits for an order, or one turns out not to be paced."""
        waiting = {process.instance for process in self.processes.values() if process.is_waiting}
        return len(waiting | self.launch.exits.keys()) == len(self.launch.instances) or self.is_concurrent

    def go(self, steps: int, until: float = math.inf) -> bool:
        """False if they were not made by `until`."""
        for process in self.processes.values():
            process.is_waiting = False
        self.order(Go(steps))
        in_time = self.wait(self.is_waiting, until, look=not self.laps())
        self.pause()
        return in_time

    def order(self, order: Message) -> None:
        self._channels.send(order)
        self.launch.signal(signal.SIGCONT)

    def pause(self) -> None:
        """Idle OpenMP threads spin and loader workers read ahead, so waiting for an order is not enough."""
        if not self.has_ended:
            self.launch.signal(signal.SIGSTOP)

    def close(self) -> None:
        self.launch.close()
        self._channels.close()

    def _age(self) -> float:
        return time.monotonic() - self.launch.started_at

    def _on_message(self, instance: int, connection: int, message: Message) -> None:
        if isinstance(message, GaveUp):
            raise self.launch.failed(Cause(message.cause), message.detail)
        if isinstance(message, Progress):
            process = self.processes.setdefault(connection, Process(instance, message))
            process.progress, process.is_waiting = message, message.is_waiting
            process.laps += message.laps
        elif isinstance(message, Report):
            self.processes[connection].report = message
        elif isinstance(message, Profiled):
            self.operators = self.operators or message.operators
