"""Measures on this machine."""

import contextlib
import resource
from dataclasses import replace

from tuner._core.failures import Failed
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.cgroups import Cgroups
from tuner._host.host import Host
from tuner._host.load import crowding_clock
from tuner._host.memory import memory_for_trials
from tuner._measure.interface import Measurement, Request
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of

_THROTTLED = StudyWarning(WarningKind.THROTTLED, "The CPU quota throttled these settings during the measurement.")
# Each instance of two launches holds a pipe and a socket, at both ends while it starts.
_FILES_A_CPU = 8
_OTHER_FILES = 256


class LocalMeasurer:
    slots = 1

    def __init__(self, job: Job, host: Host) -> None:
        self._host = host
        self._pairing = scenario_of(job).pairing(host, memory_for_trials(host.hardware))
        self._cgroups = Cgroups() if host.hardware.cpu_quota else None
        self._file_limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = _OTHER_FILES + _FILES_A_CPU * len(host.hardware.cpus)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, needed)), hard))

    def measure(self, request: Request) -> Measurement:
        throttled, crowding = self._throttled_periods(), crowding_clock(self._host.hardware)
        try:
            measurement = self._pairing.measure(request)
        except Failed as failed:
            return Measurement(failure=failed.failure, log=failed.log, host=self._host.name)
        if self._throttled_periods() > throttled:
            measurement = measurement.warned(_THROTTLED)
        return replace(measurement, host=self._host.name, crowding=crowding_clock(self._host.hardware) - crowding)

    def close(self) -> None:
        self._pairing.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)

    def _throttled_periods(self) -> int:
        return self._cgroups.throttled_periods() if self._cgroups else 0
