"""One launch whose processes make steps, and all that its processes have reported."""

import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tuner._core.failures import Cause, Failure
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.process.launch import Launch
from tuner._measure.scenario import Scenario
from tuner._measure.steps.channels import Channels
from tuner._protection.kept import Keeps
from tuner._runtime.base.messages import Message
from tuner._space.layout import place
from tuner._space.plan import LaunchPlan
from tuner._worker.facts import Watched
from tuner._worker.protocol import Forked, GaveUp, Held, Lap, Profiled, Progress, Report, Tally

_FAIR_PART = 0.2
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


@dataclass(eq=False)
class Process:
    instance: int
    progress: Progress
    laps: list[Lap] = field(default_factory=list)
    samples: int = 0
    # When the program had run its last line.
    finished_at: float | None = None
    report: Report | None = None
    is_waiting: bool = False
    held: Held | None = None
    watched: Watched | None = None

    @property
    def model_seconds(self) -> float:
        return self.watched.seconds["model"] if self.watched else 0.0


@dataclass(eq=False)
class ForkState:
    """A fork of a held process. What happens to it does not touch the run."""

    pid: int | None = None
    laps: list[Lap] = field(default_factory=list)
    report: Report | None = None
    operators: dict[str, float] | None = None
    failure: Failure | None = None
    is_waiting: bool = False

    def take(self, message: Message | None) -> None:
        if isinstance(message, Progress):
            self.is_waiting = message.is_waiting
            self.laps += message.laps
        elif isinstance(message, Report):
            self.report = message
        elif isinstance(message, Profiled):
            self.operators = message.operators
        elif isinstance(message, GaveUp):
            self.failure = Failure(Cause(message.cause), message.detail)
        elif message is None:
            self.failure, self.is_waiting = self.failure or Failure(Cause.CRASH, "it crashed"), False


class Run:
    def __init__(
        self,
        setup: Setup,
        plan: LaunchPlan,
        argv: Sequence[str],
        variables: Mapping[str, str],
        deadline: float,
        keeps: Keeps = "caches",
    ) -> None:
        self.plan, self.deadline = plan, deadline
        self.processes: dict[int, Process] = {}
        self.operators: dict[str, float] | None = None
        self.forks: list[ForkState] = []
        self._forks: dict[int, ForkState] = {}
        channels = self._channels = Channels(len(place(plan.layout, setup.host.hardware)), self._on_message)
        extra = [{**own, **variables} for own in channels.variables]
        self.launch = Launch(setup.scenario, setup.host, plan, argv, extra, channels=[channels.folder], keeps=keeps)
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
    def age(self) -> float:
        return time.monotonic() - self.launch.started_at

    @property
    def start_seconds(self) -> float | None:
        """Until the first call of a model, and all one-off preparation since. None if no model has been called."""
        reported = [process.progress for process in self.processes.values()]
        if not reported:
            return None
        return (
            min(each.began_at for each in reported) - self.launch.executed_at + max(each.one_off for each in reported)
        )

    @property
    def report(self) -> Report | None:
        """Of the first rank of the first instance."""
        found = [(each.instance, each.report.rank, each.report) for each in self.processes.values() if each.report]
        return min(found, key=lambda entry: entry[:2])[2] if found else None

    @property
    def is_held(self) -> bool:
        return any(process.held for process in self.processes.values())

    def working(self) -> list[Process]:
        """Those that did a fair part of the models' work, the busiest first. A parent may only have warmed one up."""
        ordered = sorted(self.processes.values(), key=lambda process: -process.model_seconds)
        return [each for each in ordered if each.model_seconds >= _FAIR_PART * ordered[0].model_seconds]

    def tallies(self, kind: str) -> list[Tally]:
        return [each.progress.tallies[kind] for each in self.processes.values() if kind in each.progress.tallies]

    def steps(self, kind: str) -> int:
        return sum(tally.steps for tally in self.tallies(kind))

    def laps(self) -> list[list[Lap]]:
        return [process.laps for process in self.processes.values() if process.laps]

    def wait(self, done: Callable[[], bool], until: float = math.inf, *, look: bool = True) -> bool:
        """Until `done`, the program's end or the time `until`. False at that time; the deadline fails the run."""
        launch = self.launch
        while not (done() or self.has_ended):
            now = time.monotonic()
            if now >= self.deadline:
                what = (
                    "was not done"
                    if any(each.progress.tallies for each in self.processes.values())
                    else "had made no step"
                )
                raise launch.failed(Cause.TIMEOUT, f"it {what} after {self.age:.0f} s")
            if now >= until:
                return False
            tick = min(now + _TICK_SECONDS, self.deadline, until)
            launch.wait(lambda: done() or self.has_ended, lambda tick=tick: tick, look=look)  # type: ignore[misc]
        if self.has_ended:
            launch.drain()
            self._check_end()
        return True

    def is_waiting(self) -> bool:
        """Whether every instance of a paced run waits for an order, or one turns out not to be paced."""
        waiting = {process.instance for process in self.processes.values() if process.is_waiting}
        return len(waiting | self.launch.exits.keys()) == len(self.launch.instances) or self.is_concurrent

    def send(self, order: Message) -> None:
        for process in self.processes.values():
            process.is_waiting = False
        self._channels.send(order, self.processes)

    def send_to(self, one: Process | ForkState, order: Message) -> None:
        one.is_waiting = False
        self._channels.send(order, [number for number, each in (self.processes | self._forks).items() if each is one])

    def order(self, order: Message) -> None:
        self.send(order)
        self.launch.signal(signal.SIGCONT)

    def pause(self) -> None:
        """Idle OpenMP threads spin and loader workers read ahead, so waiting for an order is not enough."""
        if not self.has_ended:
            self.launch.signal(signal.SIGSTOP)

    def close(self) -> None:
        self.launch.close()
        self._channels.close()

    def _check_end(self) -> None:
        """Raises if the program should not have ended yet."""

    def _on_message(self, instance: int, connection: int, message: Message | None) -> None:
        if isinstance(message, Forked):
            self._forks[connection] = self.forks[message.number]
            self._forks[connection].pid = message.pid
        elif connection in self._forks:
            self._forks[connection].take(message)
        elif isinstance(message, GaveUp):
            raise self.launch.failed(Cause(message.cause), message.detail)
        elif isinstance(message, Held):
            self.processes[connection].held = message
        elif isinstance(message, Progress):
            process = self.processes.setdefault(connection, Process(instance, message))
            process.progress, process.is_waiting = message, message.is_waiting
            process.laps += message.laps
            process.samples += sum(lap.samples for lap in message.laps)
            process.finished_at = time.monotonic() if message.is_exiting else None
            process.watched = message.watched or process.watched
        elif isinstance(message, Report):
            self.processes[connection].report = message
        elif isinstance(message, Profiled):
            self.operators = self.operators or message.operators
