"""Puts reference runs between the trials, for work that cannot be paused or cannot run twice at once."""

import math
import operator
import time
from collections.abc import Callable
from dataclasses import replace

from tuner._core.failures import Cause, Failed
from tuner._core.statistics import SURPRISE
from tuner._measure.interface import Measurement, Request, Sample
from tuner._measure.pairing.first_runs import FirstRuns, RunAlone
from tuner._space.plan import LaunchPlan

_cost = operator.attrgetter("cost")


class Sequential:
    def __init__(self, run_alone: RunAlone) -> None:
        self._run_alone, self._first_runs = run_alone, FirstRuns(self._run_and_remember)
        self._last_run: tuple[LaunchPlan, Measurement] | None = None
        self._latest: tuple[LaunchPlan, Sample] | None = None
        self._previous: Sample | None = None

    def measure(self, request: Request) -> Measurement:
        began = time.monotonic()
        try:
            return self._measure(request, began)
        except Failed as failed:
            has_run_out = time.monotonic() - began >= (request.time_limit or math.inf)
            is_late = failed.failure.cause is Cause.TIMEOUT and has_run_out
            if not (is_late and self._last_run and self._last_run[0] == request.plan == request.reference):
                raise
            # One run of the baseline is enough to say how much time a study needs.
            return replace(self._last_run[1], reference=self._last_run[1].sample, pruned=True)

    def _run_and_remember(self, plan: LaunchPlan, request: Request, reference: Sample | None) -> Measurement:
        self._last_run = plan, self._run_alone(plan, request, reference)
        return self._last_run[1]

    def _measure(self, request: Request, began: float) -> Measurement:

        def in_time_left() -> Request:
            return request.after(time.monotonic() - began)

        before = (
            self._latest[1] if self._latest and self._latest[0] == request.reference and not request.fresh else None
        )
        if before is None and request.reference_first:
            before = self._run_reference(request.reference, in_time_left)
        # The latest run of the reference may have stalled, and would then hide that the trial has too.
        earlier = [each for each in (before, self._previous) if before and each]
        measurement = self._first_runs.run_warm(request.plan, in_time_left, min(earlier, key=_cost, default=None))
        is_paired = before and (request.fresh or request.plan == request.reference)
        after = before if before and is_paired else self._run_reference(request.reference, in_time_left)
        low, high = sorted(((before or after).cost, after.cost))
        # A stall only ever adds time.
        cost = low if math.log(high / low) > SURPRISE else math.sqrt(low * high)
        return replace(measurement, reference=replace(after, cost=cost))

    def close(self) -> None:
        """Nothing runs between measurements."""

    def _run_reference(self, plan: LaunchPlan, request: Callable[[], Request]) -> Sample:
        self._previous = self._latest[1] if self._latest and self._latest[0] == plan else None
        self._latest = None
        try:
            sample = self._first_runs.run_warm(plan, request, None).sample
        except Failed as failed:
            failed.failure = replace(failed.failure, in_reference=True)
            raise
        assert sample is not None
        self._latest = plan, sample
        return sample
