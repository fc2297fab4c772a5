"""Interleaves a trial with its reference where two copies fit in memory, and runs them in turn where they do not."""

from collections.abc import Sequence

from tuner._core.failures import Cause, Failed
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.host import Host
from tuner._measure.interface import Measurement, Request
from tuner._measure.pairing.interleaved import Interleaved
from tuner._measure.pairing.sequential import Sequential
from tuner._measure.scenario import LoopScenario

_ALONE = StudyWarning(
    WarningKind.NOT_INTERLEAVED,
    "Two copies did not fit in memory, so the baseline ran between the trials, which is noisier.",
)


class InterleavedIfItFits:
    def __init__(self, scenario: LoopScenario, host: Host, memory_room: float) -> None:
        self._interleaved = Interleaved(scenario, host, memory_room)
        self._sequential = Sequential(self._interleaved.run_alone)
        self._interleaves = scenario.interleaves and not scenario.protection.uses_real_files

    def measure(self, request: Request) -> Measurement:
        if not self._interleaves:
            return self._sequential.measure(request)
        try:
            return self._interleaved.interleave(request)
        except Failed as failed:
            if failed.failure.cause is not Cause.MEMORY:
                raise
        # It may yet fit on its own. If even two baselines do not fit, no later pair will.
        self._interleaved.close()
        self._interleaves = request.plan != request.reference
        return self._sequential.measure(request).warned(_ALONE)

    @property
    def can_group(self) -> bool:
        return self._interleaves

    def measure_group(self, requests: Sequence[Request]) -> Sequence[Measurement | Failed | None]:
        return self._interleaved.interleave_group(requests)

    def close(self) -> None:
        self._interleaved.close()
