"""Puts reference runs between the trials, for work that cannot be paused or cannot run twice at once."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from tuner._core.failures import Failed
from tuner._measure.interface import Measurement, Request, Sample
from tuner._space.plan import LaunchPlan

RunAlone = Callable[[LaunchPlan, Request, Sample | None], Measurement]


class Sequential:
    def __init__(self, run_alone: RunAlone) -> None:
        self._run_alone = run_alone
        self._latest: tuple[LaunchPlan, Sample] | None = None
        self._reference_first = True

    def measure(self, request: Request) -> Measurement:
        began = time.monotonic()

        def in_time_left() -> Request:
            limit = request.time_limit
            return request if limit is None else replace(request, time_limit=limit - (time.monotonic() - began))

        before = (
            self._latest[1] if self._latest and self._latest[0] == request.reference and not request.fresh else None
        )
        # Fresh pairs take turns at going first, so that a trend cancels.
        if before is None and (self._reference_first or not request.fresh):
            before = self._run_reference(in_time_left())
        self._reference_first ^= request.fresh
        measurement = self._run_alone(request.plan, in_time_left(), before)
        after = before if request.fresh and before else self._run_reference(in_time_left())
        return replace(measurement, reference=replace(after, cost=math.sqrt((before or after).cost * after.cost)))

    def close(self) -> None:
        """Nothing runs between measurements."""

    def _run_reference(self, request: Request) -> Sample:
        self._latest = None
        try:
            sample = self._run_alone(request.reference, request, None).sample
        except Failed as failed:
            failed.failure = replace(failed.failure, in_reference=True)
            raise
        assert sample is not None
        self._latest = request.reference, sample
        return sample
