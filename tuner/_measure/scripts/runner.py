"""Times a program on a stretch of its work: in short turns beside others, on its own, or from start to exit."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tuner._core.failures import Cause, Failed
from tuner._host.load import busy_seconds
from tuner._measure.interface import Request
from tuner._measure.pairing.runner import CannotTakeTurns, Runner
from tuner._measure.pairing.stopping_rule import TURN_SECONDS
from tuner._measure.scripts.program_run import ProgramRun
from tuner._measure.scripts.samples import prove
from tuner._measure.scripts.stretch import Stretch, stretch_so_far

# A run on its own is timed for at least this long, and for this many steps.
_ALONE_SECONDS = 2.5
_ALONE_STEPS = 4
# To reach the point where the other side stopped, it may go on for this many times as long.
_CATCHING_UP = 4
# A whole run that has taken this many times its reference's time, times the cutoff, cannot win.
_HOPELESS = 3.0


@dataclass(frozen=True)
class Pace:
    """Positions in the work: the one from which all runners count, and the next one that each is to reach."""

    start: float
    previous: float
    goal: float


@dataclass
class Deadline:
    """By when a run must have made its first step, in seconds from its start, and what it means if it has not."""

    seconds: float = math.inf
    detail: str = ""


class ProgramRunner(Runner):
    def __init__(self, run: ProgramRun, first_step: Deadline) -> None:
        self.run, self.stretch, self._first_step = run, Stretch(0, 0), first_step

    @property
    def cost(self) -> float:
        if self.stretch.end <= self.stretch.start:
            return self.run.seconds
        times = self.run.timeline().between(self.stretch.start, self.stretch.end)
        return times.seconds / times.samples

    @property
    def memory(self) -> int | None:
        return self.run.launch.memory

    def allow_memory(self, room: float) -> None:
        self.run.launch.memory_room = room

    def prove(self, request: Request) -> None:
        prove(self.run, profile=request.profile)

    def close(self) -> None:
        self.run.close()

    def _too_slow(self) -> Failed:
        return self.run.launch.failed(Cause.PREPARATION, self._first_step.detail)


class PacedRunner(ProgramRunner):
    """It waits for orders between its steps, and goes through the work together with the others."""

    def __init__(self, run: ProgramRun, first_step: Deadline) -> None:
        super().__init__(run, first_step)
        # Samples a step, and a second.
        self.batch = self.rate = 0.0
        self.pace: Pace | None = None

    @property
    def position(self) -> float:
        return sum(lap.samples for laps in self.run.laps() for lap in laps) / self.run.replicas

    def load(self) -> None:
        self.run.wait(self.run.is_waiting)
        self.run.launch.look()
        self.run.pause()
        self._first_step.seconds -= self.run.age

    def warm(self) -> None:
        run = self.run
        if not run.is_concurrent and not run.go(1, time.monotonic() + self._first_step.seconds):
            raise self._too_slow()
        while not run.is_concurrent and run.warm_up() is None and not run.has_ended:
            run.go(1)
        if run.is_concurrent:
            raise CannotTakeTurns
        run.launch.look()
        laps = [lap for own in run.laps() for lap in own[-1:]]
        if not laps:
            raise run.launch.failed(Cause.NO_STEPS, "it ended without a step of the kind that the baseline makes")
        self.batch = sum(lap.samples / lap.steps for lap in laps) / run.replicas
        self.rate = self.batch / max(lap.latency or TURN_SECONDS for lap in laps)
        self.stretch.start = self.stretch.end = self.position

    def turn(self, pace: Pace) -> Iterator[None]:
        self.pace = pace
        self._advance_to(pace.start)
        yield
        self._advance_to(pace.goal)

    def _advance_to(self, goal: float) -> None:
        while (position := self.position) < goal and not self.run.has_ended:
            steps, before, began = math.ceil((goal - position) / self.batch), busy_seconds(), time.monotonic()
            self.run.go(steps)
            if self.run.is_concurrent:
                raise CannotTakeTurns
            seconds, stretch = time.monotonic() - began, self.stretch
            stretch.seconds, stretch.end = stretch.seconds + seconds, self.position
            for cpu, busy in busy_seconds().items():
                stretch.busy[cpu] = stretch.busy.get(cpu, 0) + busy - before.get(cpu, busy)
            if done := self.position - position:
                self.batch, self.rate = done / steps, done / seconds


class FreeRunner(ProgramRunner):
    """It runs freely, with the CPUs to itself. Its time starts anew whenever one more process begins to step."""

    def __init__(self, run: ProgramRun, first_step: Deadline, request: Request, after: ProgramRunner | None) -> None:
        super().__init__(run, first_step)
        self._request, self._after = request, after

    def warm(self) -> None:
        if not self.run.wait(lambda: bool(self.run.processes), self.run.launch.started_at + self._first_step.seconds):
            raise self._too_slow()

    def turn(self, pace: None) -> Iterator[None]:
        self.stretch = self._timed()
        yield

    def _timed(self) -> Stretch:
        run, other = self.run, self._after and self._after.stretch
        run.wait(lambda: bool(run.laps()))
        # Processes that start together finish importing within a good part of that time of each other.
        least = max(_ALONE_SECONDS, run.age / 2 if run.is_concurrent else 0)
        before, began = busy_seconds(), time.monotonic()
        while True:
            run.wait(lambda: False, time.monotonic() + TURN_SECONDS)
            stretch = stretch_so_far(run)
            if run.has_ended:
                stretch = stretch or Stretch(0, 0)
                break
            if stretch and stretch.seconds >= least:
                timed = len(run.timeline().between(stretch.start, stretch.end).latencies)
                has_caught_up = not other or stretch.end >= other.end or stretch.seconds > _CATCHING_UP * other.seconds
                if has_caught_up and timed >= max(_ALONE_STEPS, self._request.least_steps):
                    break
        share = stretch.seconds / (time.monotonic() - began)
        stretch.busy = {cpu: (busy - before.get(cpu, busy)) * share for cpu, busy in busy_seconds().items()}
        return stretch


class WholeRunner(FreeRunner):
    """It runs freely to its end."""

    @property
    def cost(self) -> float:
        return self.run.seconds

    def _timed(self) -> Stretch:
        run, cutoff = self.run, self._request.cutoff
        bound = _HOPELESS * max(1, cutoff) * self._after.run.seconds if cutoff and self._after else math.inf
        if not run.wait(lambda: False, time.monotonic() + bound):
            raise run.launch.failed(Cause.SLOW, "it was so much slower than the baseline that it was cut off")
        return (stretch_so_far(run) if run.laps() else None) or Stretch(0, 0)
