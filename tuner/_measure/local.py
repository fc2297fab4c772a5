"""Measures on this machine."""

import contextlib
import resource
from dataclasses import replace

from tuner._host.cgroups import Cgroups
from tuner._host.memory import memory_for_trials
from tuner._measure.host import Host
from tuner._measure.interface import Failed, Measurement, Request
from tuner._measure.job import Job
from tuner._measure.pairing.interleaved import Interleaved
from tuner._measure.pairing.sequential import Sequential
from tuner._measure.whole_runs.runner import CommandRunner

_THROTTLED = "The CPU quota throttled these settings during the measurement."
_ALONE = "Two copies did not fit in memory, so the baseline ran between the trials, which is noisier."


class LocalMeasurer:
    slots = 1

    def __init__(self, job: Job, host: Host) -> None:
        room = memory_for_trials(host.hardware)
        self._host = host
        self._interleaved = Interleaved(job, host, room)
        runner = self._interleaved if job.has_steps else CommandRunner(job, host, room)
        self._sequential = Sequential(runner.run_alone)
        self._interleaves = job.has_steps and not job.one_at_a_time
        self._cgroups = Cgroups() if host.hardware.cpu_quota else None
        # Each instance of two launches holds a pipe and a socket.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 256 + 8 * len(host.hardware.cpus))), hard))

    def measure(self, request: Request) -> Measurement:
        throttled = self._throttled_periods()
        try:
            measurement = self._measure(request)
        except Failed as failed:
            return Measurement(failure=failed.failure, log=failed.log, host=self._host.name)
        if self._throttled_periods() > throttled:
            measurement = _warned(measurement, _THROTTLED)
        return replace(measurement, host=self._host.name)

    def close(self) -> None:
        self._interleaved.close()

    def _measure(self, request: Request) -> Measurement:
        if not self._interleaves:
            return self._sequential.measure(request)
        try:
            return self._interleaved.interleave(request)
        except Failed as failed:
            if failed.failure.cause != "memory":
                raise
        # It may yet fit on its own. If even two baselines do not fit, no later pair will.
        self._interleaved.close()
        self._interleaves = request.plan != request.reference
        return _warned(self._sequential.measure(request), _ALONE)

    def _throttled_periods(self) -> int:
        return self._cgroups.throttled_periods() if self._cgroups else 0


def _warned(measurement: Measurement, warning: str) -> Measurement:
    sample = measurement.sample
    return replace(measurement, sample=sample and replace(sample, warnings=(*sample.warnings, warning)))
