"""Measures on this machine."""

import contextlib
import resource
from dataclasses import replace

from tuner._hardware.cgroups import Cgroups
from tuner._measure.alternating import Alternating
from tuner._measure.command import CommandRunner
from tuner._measure.host import Host
from tuner._measure.interface import Failed, Measurement, Request
from tuner._measure.job import Job
from tuner._measure.memory import memory_for_trials
from tuner._measure.stepping import Stepping

_THROTTLED = "The CPU quota throttled these settings during the measurement."
_ALONE = "Two copies did not fit in memory, so the baseline ran between the trials, which is noisier."


class LocalMeasurer:
    slots = 1

    def __init__(self, job: Job, host: Host) -> None:
        room = memory_for_trials(host.hardware)
        self._host = host
        self._stepping = Stepping(job, host, room)
        runner = self._stepping if job.has_steps else CommandRunner(job, host, room)
        self._alternating = Alternating(runner.run_alone)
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
        self._stepping.close()

    def _measure(self, request: Request) -> Measurement:
        if not self._interleaves:
            return self._alternating.measure(request)
        try:
            return self._stepping.interleave(request)
        except Failed as failed:
            if failed.failure.cause != "memory":
                raise
        # It may yet fit on its own. If even two baselines do not fit, no later pair will.
        self._stepping.close()
        self._interleaves = request.plan != request.reference
        return _warned(self._alternating.measure(request), _ALONE)

    def _throttled_periods(self) -> int:
        return self._cgroups.throttled_periods() if self._cgroups else 0


def _warned(measurement: Measurement, warning: str) -> Measurement:
    sample = measurement.sample
    return replace(measurement, sample=sample and replace(sample, warnings=(*sample.warnings, warning)))
