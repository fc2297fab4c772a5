"""Measures on this machine."""

import contextlib
import os
import resource
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tuner._core.failures import PASSING, Cause, Failed
from tuner._core.secrets import secrets_in_environment, without_secrets
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.cgroups import Cgroups
from tuner._host.host import Host
from tuner._host.load import crowding_clock
from tuner._host.memory import memory_for_trials
from tuner._measure.interface import Measurement, Purpose, Request
from tuner._measure.job import Job
from tuner._measure.pairing.loop import Loop
from tuner._measure.scenarios import scenario_of
from tuner._measure.watch.screen import ScreenWork
from tuner._space.layout import place

_THROTTLED = StudyWarning(WarningKind.THROTTLED, "The CPU quota throttled these settings during the measurement.")
# Larger groups would save little more, and the sampler would choose more trials blind.
_GROUP_SIZE = 4
# A trial joins a group if its share of the memory is this many times what the reference suggests that it needs.
_HEADROOM = 3
_FORK_HEADROOM = 2
# These may come from the company that a trial had, such as a lack of memory or a clash over a port.
_DOUBTFUL_IN_A_GROUP = (Cause.MEMORY, Cause.CRASH, Cause.NO_STEPS, *PASSING)
# Each instance of a group's launches holds a pipe and a socket, at both ends while it starts.
_FILES_A_CPU = 4 * (_GROUP_SIZE + 2)
_OTHER_FILES = 256


class LocalMeasurer:
    slots = 1

    def __init__(self, job: Job, host: Host) -> None:
        self._host, self._memory_room = host, memory_for_trials(host.hardware)
        scenario = scenario_of(job)
        self._protection, self._secrets = scenario.protection, job.secrets() | secrets_in_environment(os.environ)
        self._protection.check()
        work = self._work = scenario.work(host, self._memory_room)
        self._loop, self._screens = Loop(work, self._memory_room), Loop(ScreenWork(job, work.held), self._memory_room)
        self._memory_a_fork: int | None = None
        self._is_program, self._trains = bool(job.command), False
        self._memory_an_instance = 0.0
        self._compiled: set[Hashable | None] = {None}
        self._cgroups = Cgroups() if host.hardware.cpu_quota else None
        # A group could not tell which of its trials was throttled, or hold each to a limit of its own.
        self._may_group = not self._cgroups and job.trial_timeout is None
        self._file_limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = _OTHER_FILES + _FILES_A_CPU * len(host.hardware.cpus)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, needed)), hard))

    @property
    def group_size(self) -> int:
        may_group = self._may_group and not self._protection.uses_real_files
        if not (self._loop.can_group and may_group and self._memory_an_instance):
            return 1
        return max(1, int(min(_GROUP_SIZE, self._memory_room / (_HEADROOM * self._memory_an_instance) - 1)))

    @property
    def screened_at_once(self) -> int:
        """Beside them are the watched process and the fork that is their reference.

        Forks that compute at once spin while they wait for each other's CPUs. That pays only for a program's large
        models in inference, where most of the time goes to converting them on one thread.
        """
        if self._memory_a_fork is None or self._trains or not self._is_program:
            return 1
        fitting = self._memory_room / (_FORK_HEADROOM * self._memory_a_fork) - 2
        return max(1, int(min(_GROUP_SIZE, self._host.hardware.budget, fitting)))

    def screen(self, requests: Sequence[Request]) -> list[Measurement]:
        finished = self._watch()
        outcomes = zip(requests, self._screens.measure_group(requests), strict=True)
        return [finished(outcome, len(requests)) if outcome else self.measure(request) for request, outcome in outcomes]

    def measure(self, request: Request) -> Measurement:
        finished, used_real_files = self._watch(), self._protection.uses_real_files
        try:
            measurement = self._measured(request)
        except Failed as failed:
            # It was stopped at its first real file, which it may make now that the runs go one at a time.
            if self._protection.uses_real_files != used_real_files:
                return self.measure(request)
            plan = request.reference if failed.failure.in_reference else request.plan
            is_baseline = plan == (request.baseline or request.reference)
            self._protection.explain(failed, is_baseline=is_baseline)
            return finished(failed, 1)
        return finished(measurement, 1)

    def measure_group(self, requests: Sequence[Request]) -> list[Measurement | None]:
        first = requests[: self.group_size]
        members = {index: each for index, each in enumerate(first) if self._can_join(each, len(first))}
        measured: list[Measurement | None] = [None] * len(requests)
        if len(members) < 2:
            return measured
        finished = self._watch()
        for index, outcome in zip(members, self._loop.measure_group(list(members.values())), strict=True):
            if outcome and not (isinstance(outcome, Failed) and outcome.failure.cause in _DOUBTFUL_IN_A_GROUP):
                measured[index] = finished(outcome, len(members))
        return measured

    def close(self) -> None:
        self._screens.close()
        self._loop.close()
        self._protection.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)

    def _measured(self, request: Request) -> Measurement:
        if request.purpose is Purpose.SCREEN:
            return self._screens.measure(request)
        self._screens.close()
        if request.purpose is Purpose.WATCH:
            watch = self._work.watch(request)
            held = self._work.held(request) if request.screens else None
            self._memory_a_fork, self._trains = (held.memory, held.run.trains) if held else (None, False)
            return Measurement(watch=replace(watch, has_sample=held is not None))
        measurement = self._loop.measure(request)
        self._compiled.add(request.plan.compilation)
        return measurement

    def _can_join(self, request: Request, group: int) -> bool:
        """Compiling anew would hold the others up for minutes."""
        needed = _HEADROOM * self._memory_an_instance * len(place(request.plan.layout, self._host.hardware))
        return needed * (group + 1) <= self._memory_room and request.plan.compilation in self._compiled

    def _watch(self) -> Callable[[Measurement | Failed, int], Measurement]:
        """The function adds what the host did from now on to the outcome of one trial of so many."""
        throttled, crowding = self._throttled_periods(), crowding_clock(self._host.hardware)

        def finished(outcome: Measurement | Failed, group: int) -> Measurement:
            if isinstance(outcome, Failed):
                failure = replace(outcome.failure, detail=without_secrets(outcome.failure.detail, self._secrets))
                log, warnings = without_secrets(outcome.log, self._secrets), self._protection.take_warnings()
                return Measurement(failure=failure, log=log, host=self._host.name, warnings=warnings)
            if (reference := outcome.reference) and reference.memory:
                each = reference.memory / max(1, len(reference.instance_cpus))
                self._memory_an_instance = max(self._memory_an_instance, each)
            if self._throttled_periods() > throttled:
                outcome = outcome.warned(_THROTTLED)
            crowded = (crowding_clock(self._host.hardware) - crowding) / group
            log, warnings = without_secrets(outcome.log, self._secrets), self._protection.after_success()
            return replace(outcome, log=log, host=self._host.name, crowding=crowded, warnings=warnings)

        return finished

    def _throttled_periods(self) -> int:
        return self._cgroups.throttled_periods() if self._cgroups else 0
