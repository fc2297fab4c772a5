"""Runs a trial of a program and its reference from their start, and times them on the same stretch of the work."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tuner._core.failures import Cause, Failed
from tuner._core.objectives import StepObjective
from tuner._measure.interface import Request
from tuner._measure.scripts import timing
from tuner._measure.scripts.run import Run
from tuner._measure.scripts.samples import prove
from tuner._measure.scripts.timing import NotPaced, Stretch
from tuner._space.plan import LaunchPlan

# Starts a run of a plan, paced or not.
Start = Callable[[LaunchPlan, bool], Run]
# A whole run that has taken this many times its reference's time, times the cutoff, cannot win.
_HOPELESS = 3.0


class TooSlowToPrepare(Exception):
    """The trial had not made its first step in the time that it was given."""


@dataclass(frozen=True)
class Pair:
    """The trial first, then the reference. Both have ended, and have a report."""

    runs: list[Run]
    stretches: list[Stretch]
    is_pruned: bool = False


@contextlib.contextmanager
def _blaming(runs: dict[bool, Run]) -> Iterator[None]:
    """A run that fails closes its launch, which tells whose failure it is."""
    try:
        yield
    except Failed as failed:
        in_reference = (
            True in runs and not runs[True].launch.is_open and (False not in runs or runs[False].launch.is_open)
        )
        # The sides share one deadline, which a slow trial can use up just before the reference's turn.
        is_shared = (
            failed.failure.cause is Cause.TIMEOUT and False in runs and bool(runs[True].laps() if True in runs else 0)
        )
        failed.failure = replace(failed.failure, in_reference=in_reference and not is_shared)
        raise
    finally:
        for run in runs.values():
            run.close()


def _await_first_step(run: Run, patience: float) -> None:
    if not run.wait(lambda: bool(run.processes), run.launch.started_at + patience):
        raise TooSlowToPrepare


def _hold_before_first_call(run: Run) -> None:
    run.wait(run.is_waiting)
    run.launch.look()
    run.pause()


def _make_first_step(run: Run, patience: float = math.inf) -> None:
    if not run.is_concurrent and not run.go(1, time.monotonic() + patience):
        raise TooSlowToPrepare
    if run.is_concurrent:
        raise NotPaced
    run.launch.look()


def side_by_side(start: Start, request: Request, objective: StepObjective, patience: float) -> Pair:
    runs: dict[bool, Run] = {}
    with _blaming(runs):
        reference = runs[True] = start(request.reference, True)
        trial = runs[False] = start(request.plan, True)
        for run in (reference, trial):
            _hold_before_first_call(run)
        imported = time.monotonic() - trial.launch.started_at
        for run, limit in ((reference, math.inf), (trial, patience - imported)):
            _make_first_step(run, limit)
            trial.launch.memory_room -= run.launch.memory if run is reference else 0
        ((stretches, is_pruned),) = timing.in_turns([trial], reference, [request], objective)
        for run in (trial, reference):
            prove(run, profile=request.profile)
    return Pair([trial, reference], stretches, is_pruned)


def in_a_group(start: Start, requests: Sequence[Request], objective: StepObjective) -> list[Pair | Failed]:
    """Several trials beside one reference. One that fails before it is warm leaves the others running."""
    with contextlib.ExitStack() as stack:
        plans = [requests[0].reference, *(request.plan for request in requests)]
        reference, *trials = runs = [stack.enter_context(contextlib.closing(start(plan, True))) for plan in plans]
        outcomes: dict[Run, Pair | Failed] = {}
        for run in runs:
            run.launch.memory_room /= len(runs)
        for stage in (_hold_before_first_call, _make_first_step, timing.warm_up):
            stage(reference)
            for trial in trials:
                try:
                    if trial not in outcomes:
                        stage(trial)
                except Failed as failed:
                    outcomes[trial] = failed
        going = {trial: request for trial, request in zip(trials, requests, strict=True) if trial not in outcomes}
        if going:
            timed = timing.in_turns(list(going), reference, list(going.values()), objective)
            outcomes |= {trial: Pair([trial, reference], *each) for trial, each in zip(going, timed, strict=True)}
            for run in (*going, reference):
                prove(run, profile=False)
    return [outcomes[trial] for trial in trials]


def one_by_one(start: Start, request: Request, patience: float, *, is_whole: bool) -> Pair:
    runs: dict[bool, Run] = {}
    stretches: dict[bool, Stretch] = {}
    for is_reference in (request.reference_first, not request.reference_first):
        only: dict[bool, Run] = {}
        with _blaming(only):
            run = runs[is_reference] = only[is_reference] = start(
                request.reference if is_reference else request.plan, False
            )
            _await_first_step(run, math.inf if is_reference else patience)
            other = stretches.get(not is_reference)
            if is_whole:
                is_bounded = request.cutoff and other and not is_reference
                bound = _HOPELESS * max(1, request.cutoff or 0) * runs[True].seconds if is_bounded else math.inf
                if (stretch := timing.whole(run, time.monotonic() + bound)) is None:
                    raise run.launch.failed(Cause.SLOW, "it was so much slower than the baseline that it was cut off")
            else:
                stretch = timing.alone(run, request, other)
            stretches[is_reference] = stretch
            prove(run, profile=request.profile)
    return Pair([runs[False], runs[True]], [stretches[False], stretches[True]])
