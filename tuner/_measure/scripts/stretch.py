"""The part of a program's work on which a run was warm and timed."""

from dataclasses import dataclass, field

from tuner._core.failures import Cause
from tuner._core.objectives import StepTimes
from tuner._measure.scripts.program_run import ProgramRun


@dataclass
class Stretch:
    """The positions between which a run was warm and timed, and how busy each CPU was meanwhile."""

    start: float
    end: float
    busy: dict[int, float] = field(default_factory=dict)
    seconds: float = 0.0


def on_the_same_stretch(runs: list[ProgramRun], stretches: list[Stretch]) -> list[StepTimes]:
    """Or each on its own, where a change of arguments leaves them little in common."""
    start, end = max(each.start for each in stretches), min(each.end for each in stretches)
    is_shared = end - start > min(each.end - each.start for each in stretches) / 2
    times = []
    for run, own in zip(runs, stretches, strict=True):
        if own.end <= own.start:
            raise run.launch.failed(Cause.NO_STEPS, "it ended before it had warmed up; try --count-by run")
        times.append(run.timeline().between(*((start, end) if is_shared else (own.start, own.end))))
    return times


def stretch_so_far(run: ProgramRun) -> Stretch | None:
    """Near its end, a run of several processes counts only as far as all of them have reported."""
    if (warming := run.warm_up()) is None:
        return None
    began = max(laps[-1].ended for laps in warming)
    ends = [laps[-1].ended for laps in run.laps() if laps[-1].ended > began] or [began]
    ended = min(ends) if run.is_concurrent and not run.has_ended else max(ends)
    timeline = run.timeline()
    return Stretch(timeline.position_at(began), timeline.position_at(ended), seconds=ended - began)
