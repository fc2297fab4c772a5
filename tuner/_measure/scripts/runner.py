"""Times a program on a stretch of its work: in turns beside others, or on its own."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tuner._core.failures import Cause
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


@dataclass(frozen=True)
class Pace:
    """Positions in the work: the one from which all runners count, and the next one that each is to reach."""

    start: float
    previous: float
    goal: float
    is_last: bool = False


class ProgramRunner(Runner):
    def __init__(self, run: ProgramRun) -> None:
        self.run, self.stretch = run, Stretch(0, 0)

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


class PacedRunner(ProgramRunner):
    """It waits for orders between its steps, and goes through the work together with the others."""

    # Looking at its memory takes a little from the turns, which only long ones can bear.
    looks = False

    def __init__(self, run: ProgramRun) -> None:
        super().__init__(run)
        # Samples a step, and a second.
        self.batch = self.rate = 0.0
        self.pace: Pace | None = None

    def load(self) -> None:
        self.run.wait(self.run.is_waiting)
        self.run.launch.look()
        self.run.pause()

    def warm(self) -> None:
        run = self.run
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
        self.stretch.start = self.stretch.end = self.run.position

    def turn(self, pace: Pace) -> Iterator[None]:
        self.pace = pace
        self._advance_to(pace.start)
        yield
        self._advance_to(pace.goal)

    def _advance_to(self, goal: float) -> None:
        while (position := self.run.position) < goal and not self.run.has_ended:
            steps, before, began = math.ceil((goal - position) / self.batch), busy_seconds(), time.monotonic()
            self.run.go(steps, look=self.looks)
            if self.run.is_concurrent:
                raise CannotTakeTurns
            seconds, stretch = time.monotonic() - began, self.stretch
            stretch.seconds, stretch.end = stretch.seconds + seconds, self.run.position
            for cpu, busy in busy_seconds().items():
                stretch.busy[cpu] = stretch.busy.get(cpu, 0) + busy - before.get(cpu, busy)
            if done := self.run.position - position:
                self.batch, self.rate = done / steps, done / seconds


class FreeRunner(ProgramRunner):
    """It runs freely, with the CPUs to itself. Its time starts anew whenever one more process begins to step."""

    def __init__(self, run: ProgramRun, request: Request, after: ProgramRunner | None) -> None:
        super().__init__(run)
        self._request, self._after = request, after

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
