"""Runs a program's job as it is deployed: to its exit, or to one position in its work on every side."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tuner._core.failures import Cause
from tuner._measure.interface import Request
from tuner._measure.pairing.stopping_rule import Round
from tuner._measure.scripts.program_run import ProgramRun
from tuner._measure.scripts.runner import FreeRunner, Pace, PacedRunner, ProgramRunner
from tuner._measure.scripts.stretch import Stretch, stretch_so_far

# A run that has taken this many times its reference's time, times the cutoff, cannot win.
_HOPELESS = 3.0


@dataclass(frozen=True)
class Extent:
    """How far the runs go."""

    # None leaves that to the time, `until`.
    position: float | None
    until: float = math.inf


def job_cost(run: ProgramRun, position: float) -> float:
    worked = run.work_until(position)
    return worked.seconds / max(1, worked.samples)


def reached_by(runners: Sequence[ProgramRunner]) -> float:
    """The position that all have reached, which is infinite if all have exited."""
    return math.inf if all(each.run.has_ended for each in runners) else min(each.stretch.end for each in runners)


class PacedJobRunner(PacedRunner):
    looks = True

    def __init__(self, run: ProgramRun, extent: Extent) -> None:
        super().__init__(run)
        self.extent = extent

    def last_turn(self, pace: Pace, runners: Sequence["PacedJobRunner"]) -> Pace:
        """The pace, cut to the extent. Once one side has exited, the others go on to their exits."""
        position, until = self.extent.position, self.extent.until
        if position is not None:
            return Pace(pace.start, pace.previous, min(pace.goal, position), is_last=pace.goal >= position)
        seconds = sum((pace.goal - pace.previous) / each.rate for each in runners)
        is_late = self.pace is not None and time.monotonic() + seconds > until
        is_last = is_late and not any(each.run.has_ended for each in runners)
        return Pace(pace.start, pace.previous, pace.goal, is_last)

    def round(self, reference: "PacedJobRunner", pace: Pace) -> Round:
        reached = reached_by([self, reference])
        if pace.is_last or reached == math.inf:
            return Round(is_last=True)
        ratio = job_cost(self.run, reached) / job_cost(reference.run, reached)
        return Round(math.log(ratio / _HOPELESS), is_last=False)


class FreeJobRunner(FreeRunner):
    """For a program that cannot take turns. The side that runs first has half of the time."""

    def __init__(self, run: ProgramRun, extent: Extent, request: Request, after: ProgramRunner | None) -> None:
        super().__init__(run, request, after)
        position = extent.position
        if position is None and after:
            position = reached_by([after])
        self._position = math.inf if position is None else position
        self._until = (time.monotonic() + extent.until) / 2 if position is None else math.inf

    @property
    def cost(self) -> float:
        return job_cost(self.run, reached_by([self]))

    def _timed(self) -> Stretch:
        run, cutoff = self.run, self._request.cutoff
        bound = _HOPELESS * max(1, cutoff) * self._after.run.seconds if cutoff and self._after else math.inf
        if not run.wait(self._is_through, time.monotonic() + bound):
            raise run.launch.failed(Cause.SLOW, "it was so much slower than the baseline that it was cut off")
        stretch = (stretch_so_far(run) if run.laps() else None) or Stretch(0, 0)
        return Stretch(stretch.start, min(run.position, self._position), seconds=stretch.seconds)

    def _is_through(self) -> bool:
        run = self.run
        return run.position >= self._position or (time.monotonic() > self._until and run.warm_up() is not None)
