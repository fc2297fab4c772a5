"""Three ways to time two runs on the same stretch of their work: in short turns, one after the other, and whole."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from tuner._core.failures import Cause
from tuner._core.objectives import StepObjective, StepTimes
from tuner._host.load import busy_seconds
from tuner._measure.interface import Request
from tuner._measure.pairing.stopping_rule import TURN_SECONDS, UNSLICED_SECONDS, Rounds
from tuner._measure.scripts.run import Run

# A run on its own is timed for at least this long, and for this many steps.
_ALONE_SECONDS = 2.5
_ALONE_STEPS = 4
# To reach the point where the other side stopped, it may go on for this many times as long.
_CATCHING_UP = 4


class NotPaced(Exception):
    """Several threads or processes make steps, so none of them can be held between two."""


@dataclass
class Stretch:
    """The positions between which a run was warm and timed, and how busy each CPU was meanwhile."""

    start: float
    end: float
    busy: dict[int, float] = field(default_factory=dict)
    seconds: float = 0.0


def on_the_same_stretch(runs: list[Run], stretches: list[Stretch]) -> list[StepTimes]:
    """Or each on its own, where a change of arguments leaves them little in common."""
    start, end = max(each.start for each in stretches), min(each.end for each in stretches)
    is_shared = end - start > min(each.end - each.start for each in stretches) / 2
    times = []
    for run, own in zip(runs, stretches, strict=True):
        if own.end <= own.start:
            raise run.launch.failed(Cause.NO_STEPS, "it ended before it had warmed up; try --count-by run")
        times.append(run.timeline().between(*((start, end) if is_shared else (own.start, own.end))))
    return times


def _stretch_so_far(run: Run) -> Stretch | None:
    """Near its end, a run of several processes counts only as far as all of them have reported."""
    if (warming := run.warm_up()) is None:
        return None
    began = max(laps[-1].ended for laps in warming)
    ends = [laps[-1].ended for laps in run.laps() if laps[-1].ended > began] or [began]
    ended = min(ends) if run.is_concurrent and not run.has_ended else max(ends)
    timeline = run.timeline()
    return Stretch(timeline.position_at(began), timeline.position_at(ended), seconds=ended - began)


def alone(run: Run, request: Request, other: Stretch | None) -> Stretch:
    """The run goes on freely. The time starts anew whenever another of its processes begins to step."""
    run.wait(lambda: bool(run.laps()))
    # Processes that start together finish importing within a good part of that time of each other.
    least = max(_ALONE_SECONDS, (time.monotonic() - run.launch.started_at) / 2 if run.is_concurrent else 0)
    before, began = busy_seconds(), time.monotonic()
    while True:
        run.wait(lambda: False, time.monotonic() + TURN_SECONDS)
        stretch = _stretch_so_far(run)
        if run.has_ended:
            stretch = stretch or Stretch(0, 0)
            break
        if stretch and stretch.seconds >= least:
            timed = len(run.timeline().between(stretch.start, stretch.end).latencies)
            has_caught_up = not other or stretch.end >= other.end or stretch.seconds > _CATCHING_UP * other.seconds
            if has_caught_up and timed >= max(_ALONE_STEPS, request.least_steps):
                break
    share = stretch.seconds / (time.monotonic() - began)
    stretch.busy = {cpu: (busy - before.get(cpu, busy)) * share for cpu, busy in busy_seconds().items()}
    return stretch


def _go(run: Run, steps: int) -> None:
    run.go(steps)
    if run.is_concurrent:
        raise NotPaced


def warm_up(run: Run) -> None:
    while run.warm_up() is None and not run.has_ended:
        _go(run, 1)


class _Paced:
    def __init__(self, run: Run) -> None:
        self.run, self.stretch = run, Stretch(0, 0)
        warm_up(run)
        run.launch.look()
        laps = [lap for own in run.laps() for lap in own[-1:]]
        if not laps:
            raise run.launch.failed(Cause.NO_STEPS, "it ended without a step of the kind that the baseline makes")
        self.batch = sum(lap.samples / lap.steps for lap in laps) / run.replicas
        self.rate = self.batch / max(lap.latency or TURN_SECONDS for lap in laps)

    @property
    def position(self) -> float:
        return sum(lap.samples for laps in self.run.laps() for lap in laps) / self.run.replicas

    def advance_to(self, goal: float) -> None:
        while (position := self.position) < goal and not self.run.has_ended:
            steps, before, began = math.ceil((goal - position) / self.batch), busy_seconds(), time.monotonic()
            _go(self.run, steps)
            seconds, stretch = time.monotonic() - began, self.stretch
            stretch.seconds += seconds
            for cpu, busy in busy_seconds().items():
                stretch.busy[cpu] = stretch.busy.get(cpu, 0) + busy - before.get(cpu, busy)
            if done := self.position - position:
                self.batch, self.rate = done / steps, done / seconds


def in_turns(
    trials: list[Run], reference: Run, requests: Sequence[Request], objective: StepObjective
) -> list[tuple[list[Stretch], bool]]:
    """All go through the work together, each paused while another runs. A trial leaves once its ratio is known.

    For each trial: its stretch and the reference's, and whether it was cut short.
    """
    sides, shuffle = [_Paced(run) for run in (*trials, reference)], random.Random(0)
    start = reached = max(side.position for side in sides)
    for side in sides:
        side.stretch.start = side.position
        side.advance_to(start)
    beside, order, number = sides[-1], sides, 0
    going = {side: (request, Rounds(finely_sliced=False)) for side, request in zip(sides, requests, strict=False)}
    pruned = set()
    while going and not any(side.run.has_ended for side in order):
        seconds = TURN_SECONDS if requests[0].sliced else UNSLICED_SECONDS
        goal = reached + max(seconds * min(side.rate for side in order), *(side.batch for side in order))
        order = order[::-1] if number % 2 else shuffle.sample(order, len(order))
        for side in order:
            side.advance_to(goal)
        previous, reached = reached, min(side.position for side in order)
        if reached <= previous:
            break
        for side, (request, rounds) in list(going.items()):
            timelines = [side.run.timeline(), reference.timeline()]
            times = [timeline.between(previous, reached) for timeline in timelines]
            rounds.log_ratios.append(math.log(objective.cost(times[0]) / objective.cost(times[1])))
            rounds.seconds += sum(each.seconds for each in times)
            if request.cutoff and rounds.clearly_above(request.cutoff):
                pruned.add(side)
            timed = min(len(timeline.between(start, reached).latencies) for timeline in timelines)
            if side in pruned or (timed >= request.least_steps and rounds.are_enough(request)):
                del going[side]
        order, number = [side for side in order if side in going or side is beside], number + 1
    for side in sides:
        side.stretch.end = side.position
    return [([side.stretch, beside.stretch], side in pruned) for side in sides[:-1]]


def whole(run: Run, until: float) -> Stretch | None:
    """None if it had not ended by `until`."""
    if not run.wait(lambda: False, until):
        return None
    return (_stretch_so_far(run) if run.laps() else None) or Stretch(0, 0)
