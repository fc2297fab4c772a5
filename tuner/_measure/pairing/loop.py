"""Measures any work: with both sides taking turns where they can, and one at a time where they cannot."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from tuner._core.failures import Cause, Failed
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._measure.interface import Measurement, Request
from tuner._measure.pairing.first_runs import FirstRuns
from tuner._measure.pairing.one_at_a_time import OneAtATime
from tuner._measure.pairing.runner import CannotTakeTurns, Work
from tuner._measure.pairing.side import blaming_the_reference
from tuner._measure.pairing.together import Outcome, Together

_CLASH = "Two copies could not run at once, so they ran one after the other, which is noisier."
_ALONE = {
    Cause.MEMORY: "Two copies did not fit in memory, so they ran one after the other, which is noisier.",
    Cause.CRASH: _CLASH,
    Cause.NO_STEPS: _CLASH,
}


class Loop:
    def __init__(self, work: Work[Any], memory_room: float, clock: Callable[[], float] = time.monotonic) -> None:
        first_runs, self._work, self._clock = FirstRuns(), work, clock
        self._together, self._one_at_a_time = (
            Together(work, memory_room, first_runs),
            OneAtATime(work, first_runs, clock),
        )
        self._can_share, self._has_shared = True, False
        self._warning: StudyWarning | None = None

    @property
    def can_group(self) -> bool:
        return self._work.has_groups and self._has_shared and self._can_share

    def measure(self, request: Request) -> Measurement:
        """It raises `Failed`."""
        began = self._clock()
        with blaming_the_reference():
            self._work.begin(request)
        try:
            return self._measure(request.after(self._clock() - began))
        except Failed as failed:
            if not self._work.mends(failed):
                raise
        return self._measure(request.after(self._clock() - began))

    def measure_group(self, requests: Sequence[Request]) -> list[Outcome]:
        """The requests have one reference. None for each trial that is left to be measured on its own."""
        members = [request for request in requests if self._work.may_join_a_group(request)]
        if len(members) < 2:
            return [None] * len(requests)
        try:
            self._work.begin(members[0])
            outcomes = dict(zip(map(id, members), self._together.measure(members), strict=True))
        # Whoever is to blame fails again on its own.
        except (Failed, CannotTakeTurns):
            outcomes = {}
        return [outcomes.get(id(request)) for request in requests]

    def close(self) -> None:
        self._together.close()
        self._work.close()

    def _measure(self, request: Request) -> Measurement:
        warning, began = self._warning, self._clock()
        if self._can_share and self._work.takes_turns(request) and not request.holds:
            try:
                return self._in_turns(request)
            except CannotTakeTurns:
                self._can_share = False
            except Failed as failed:
                warning = self._fall_back(request, failed)
        self._together.close()
        measurement = self._one_at_a_time.measure(request.after(self._clock() - began))
        return measurement.warned(warning) if warning else measurement

    def _in_turns(self, request: Request) -> Measurement:
        (outcome,) = self._together.measure([request])
        if isinstance(outcome, Failed):
            raise outcome
        assert outcome is not None
        self._has_shared = True
        return outcome

    def _fall_back(self, request: Request, failed: Failed) -> StudyWarning:
        """Raises the failure again, unless it may have come from the company that the two sides had."""
        cause, is_baseline = failed.failure.cause, request.plan == request.reference
        if cause is not Cause.MEMORY and not (cause in _ALONE and is_baseline and self._work.has_run):
            raise failed
        warning = StudyWarning(WarningKind.NOT_INTERLEAVED, _ALONE[cause])
        # A trial may yet fit on its own. If even two baselines cannot run, no later pair will.
        if is_baseline:
            self._can_share, self._warning = False, warning
        return warning
