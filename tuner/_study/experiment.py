"""What every phase measures through: the work, its measurer, its limits and the time left."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tuner._core.errors import InputError, TuneError
from tuner._core.failures import PASSING, Cause, Failure, quoted_end
from tuner._core.objectives import STEP_OBJECTIVES
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._measure.interface import GroupMeasurer, Measurement, Measurer, Purpose, Request, Screener, Watch
from tuner._measure.job import Job
from tuner._measure.scenario import Scenario
from tuner._measure.scenarios import scenario_of
from tuner._results.result import Limits
from tuner._space.plan import LaunchPlan
from tuner._space.space import SettingsKey, key_of
from tuner._space.values import Settings, changes, describe
from tuner._study.budget import Budget
from tuner._study.estimates import typical_seconds
from tuner._study.job_length import for_the_job
from tuner._study.observer import Observer
from tuner._study.thresholds import share_in_group

if TYPE_CHECKING:
    from tuner._study.ledger import Ledger

_log = logging.getLogger(__name__)
# Enough of a failed baseline's output to hold a traceback.
_OUTPUT_LINES = 25
# A p99 needs 100 steps to exist at all. The search makes do with a rough one.
_LATENCY_STEPS = 30
_CONFIRMED_LATENCY_STEPS = 100
# The next launch is expected to take as long as the latest few did, and this much more.
_RECENT_LAUNCHES = 8
_TIME_MARGIN = 1.2
# The clock of the CPUs' load ticks a hundred times a second, so less crowding than this may be rounding.
_CROWDED_SECONDS = 0.2


@dataclass(frozen=True)
class Setback:
    detail: str
    # It says nothing about the settings.
    is_passing: bool = False


@dataclass
class Experiment:
    job: Job
    measurer: Measurer
    limits: Limits = field(default_factory=Limits)
    observer: Observer = field(default_factory=Observer)
    budget: Budget = field(default_factory=Budget)
    durations: list[float] = field(default_factory=list)
    phases: Counter[str] = field(default_factory=Counter)
    baseline: LaunchPlan | None = None
    ledger: "Ledger | None" = None
    # After the search: what last went wrong with each set of settings, and the failures that were theirs.
    setbacks: dict[SettingsKey, Setback] = field(default_factory=dict)
    crashes: list[tuple[Settings, Failure]] = field(default_factory=list)
    # What the launches have shown about the program as a whole.
    warnings: dict[StudyWarning, None] = field(default_factory=dict)
    # Over the whole study, and since each confirmation began.
    crowding: list[float] = field(default_factory=lambda: [0.0])

    @cached_property
    def scenario(self) -> Scenario:
        return scenario_of(self.job)

    @property
    def can_screen(self) -> bool:
        return isinstance(self.measurer, Screener)

    @property
    def screened_at_once(self) -> int:
        return self.measurer.screened_at_once if isinstance(self.measurer, Screener) else 1

    @property
    def launch_seconds(self) -> float:
        """What the next measurement is likely to take, on the safe side."""
        return _TIME_MARGIN * typical_seconds(self.durations[-_RECENT_LAUNCHES:])

    @property
    def closing_seconds(self) -> float:
        """For what must still be measured after a confirmation's pairs."""
        return self.scenario.closing_launches * self.launch_seconds

    @property
    def group_size(self) -> int:
        return self.measurer.group_size if isinstance(self.measurer, GroupMeasurer) else 1

    @property
    def host_was_busy(self) -> bool:
        return max(self.crowding) > _CROWDED_SECONDS

    def watch_the_host_anew(self) -> None:
        """A quiet search must not hide a crowded confirmation."""
        self.crowding.append(0.0)

    def watch(
        self, plan: LaunchPlan, seconds: float, what: str, *, screens: bool = False, is_needed: bool = True
    ) -> Watch:
        """It raises if the run fails, unless that is tune's fault and the work can go on without it."""
        request = self.request(plan, plan, purpose=Purpose.WATCH, watch_seconds=seconds, screens=screens)
        measurement = self.measurer.measure(self._in_time(request))
        self._take_warnings(measurement)
        self._kept(request, measurement)
        if (failure := measurement.failure) and failure.cause is Cause.OURS and not is_needed:
            text = f"Nothing was diagnosed or screened, since {failure.detail}."
            self._take_warnings(Measurement(warnings=(StudyWarning(WarningKind.NOT_WATCHED, text),)))
        elif failure:
            raise self.stopped(what, failure, measurement.log)
        return measurement.watch or Watch()

    def screen(self, requests: Sequence[Request]) -> Sequence[Measurement]:
        assert isinstance(self.measurer, Screener)
        began = self.budget.clock()
        measurements = self.measurer.screen(requests)
        for request, measurement in zip(requests, measurements, strict=True):
            self._take_warnings(measurement)
            self._kept(request, replace(measurement, seconds=self.budget.clock() - began))
        return measurements

    def stopped(self, what: str, failure: Failure, log: str) -> TuneError:
        if failure.cause is Cause.TIMEOUT and self.budget.is_over:
            failure = replace(failure, detail=f"--timeout ran out before it had been measured: {failure.detail}")
        return stopped_by(what, failure, log)

    def request(self, plan: LaunchPlan, reference: LaunchPlan, **options: Any) -> Request:
        request = Request(plan, reference, late_after=self.limits.p99, baseline=self.baseline, **options)
        if STEP_OBJECTIVES[self.job.objective].is_tail or self.limits.p99 is not None:
            return replace(request, least_steps=_CONFIRMED_LATENCY_STEPS if request.fresh else _LATENCY_STEPS)
        return request

    def measure(self, request: Request) -> Measurement:
        return self._noted(request, self._stored(request) or self._new(request))

    def measure_all(self, requests: Sequence[Request]) -> Iterator[Measurement]:
        """On several hosts at once, or as one group beside their reference, or else one by one."""
        if self.measurer.slots > 1:
            pool = ThreadPoolExecutor(self.measurer.slots)
            try:
                yield from list(pool.map(self.measure, requests))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
            return
        began, stored = self.budget.clock(), list(map(self._stored, requests))
        grouped = iter(self._grouped([request for request, each in zip(requests, stored, strict=True) if not each]))
        for request, each in zip(requests, stored, strict=True):
            yield self._noted(request, each or next(grouped) or self._new(request.after(self.budget.clock() - began)))

    def _noted(self, request: Request, measurement: Measurement) -> Measurement:
        self._take_warnings(measurement)
        self.crowding = [seconds + measurement.crowding for seconds in self.crowding]
        settings, failure, sample = request.plan.settings, measurement.failure, measurement.sample
        if request.purpose is Purpose.TRIAL:
            return measurement
        if failure:
            who = "the baseline" if failure.in_reference else "they"
            self.setbacks[key_of(settings)] = Setback(f"{who} failed: {failure.detail}", failure.is_passing)
            self.crashes += [] if failure.is_passing else [(settings, failure)]
        # A replay of the model's calls has no memory of its own to hold to a limit.
        elif request.purpose is not Purpose.SCREEN and sample and (broken := self.limits.broken_by(sample)):
            self.setbacks[key_of(settings)] = Setback(f"they had {broken}")
        return measurement

    def _note_crash_of_reference(self, request: Request, failure: Failure | None) -> None:
        """It says nothing about the settings that were measured, but it does about the reference's own."""
        is_baseline = request.reference == (self.baseline or request.reference)
        if failure and failure.in_reference and failure.cause not in PASSING and not is_baseline:
            self.crashes.append((request.reference.settings, replace(failure, in_reference=False)))

    def _take_warnings(self, measurement: Measurement) -> None:
        """Each is shown at once, since the study may never get as far as a result."""
        for warning in measurement.warnings:
            if warning not in self.warnings:
                self.warnings[warning] = None
                self.observer.notice(f"warning: {warning}")

    def _stored(self, request: Request) -> Measurement | None:
        return self.ledger.take(request) if self.ledger else None

    def _new(self, request: Request) -> Measurement:
        """A failed reference or a fault of ours gets one more chance, as in the finals a launch that was lost does."""
        first_began = self.budget.clock()
        for attempt in range(2):
            began = self.budget.clock()
            measurement = self.measurer.measure(self._in_time(request))
            self._take_warnings(measurement)
            self._note_crash_of_reference(request, measurement.failure)
            if not measurement.failure:
                self.durations += [] if request.whole else [self.budget.clock() - began]
                break
            is_bad_luck = measurement.failure.in_reference or (
                request.purpose is not Purpose.TRIAL and self.ledger and measurement.failure.is_passing
            )
            may_pass = measurement.failure.cause is Cause.OURS or (is_bad_luck and self.durations)
            if not may_pass or attempt or self.budget.is_over:
                break
        return self._kept(request, replace(measurement, seconds=self.budget.clock() - first_began))

    def _grouped(self, requests: Sequence[Request]) -> list[Measurement | None]:
        """None for each that is left to run on its own. A choice's pairs must be independent, so they share nothing."""
        measurer, began = self.measurer, self.budget.clock()
        can_share = len(requests) > 1 and all(request.whole or not request.fresh for request in requests)
        if not (can_share and isinstance(measurer, GroupMeasurer) and measurer.group_size > 1):
            return [None] * len(requests)
        measured = measurer.measure_group(list(map(self._in_time, requests)))
        group = sum(map(bool, measured))
        seconds = (self.budget.clock() - began) / max(1, group)
        if not requests[0].whole:
            self.durations += [seconds / share_in_group(group) for each in measured if each and each.sample]
        return [
            each and self._kept(request, replace(each, group=group, seconds=seconds))
            for request, each in zip(requests, measured, strict=True)
        ]

    def _in_time(self, request: Request) -> Request:
        limit = min(self.budget.limit, request.time_limit or math.inf)
        return replace(request, time_limit=None if limit == math.inf else limit)

    def _kept(self, request: Request, measurement: Measurement) -> Measurement:
        if measurement.failure and measurement.failure.cause is Cause.INPUT:
            raise InputError(f"{self.scenario.describe()}: {measurement.failure.detail}.")
        measurement = for_the_job(self.job, request, measurement, self.ledger.trials if self.ledger else ())
        self.phases.update(measurement.phases)
        _log.debug("%s", _describe(request, measurement))
        if self.ledger:
            self.ledger.add(request, measurement)
        return measurement


def _describe(request: Request, measurement: Measurement) -> str:
    plan, beside = request.plan, request.reference
    # A plan that was read from an env file has variables, and no settings.
    what = changes(plan.settings, beside.settings) if plan.settings or plan == beside else "the file"
    if measurement.sample is None:
        return f"{what}: {measurement.failure and measurement.failure.detail}"
    gain, seen = math.exp(-measurement.log_ratio), describe(measurement.sample.applied)
    reference = "fresh" if request.fresh else "kept" if measurement.group == 1 else "shared"
    return f"{what}: {gain:.3f}x beside a {reference} reference in {measurement.seconds:.1f} s; {seen}"


def stopped_by(what: str, failure: Failure, log: str) -> TuneError:
    """The error for a failure that leaves nothing to compare with, with the end of the output."""
    lines = quoted_end(log, _OUTPUT_LINES)
    advice = "Raise --trial-timeout or --timeout." if failure.cause is Cause.TIMEOUT else ""
    return TuneError("\n".join(filter(None, [f"{what} failed: {failure.detail}.", *lines, advice])))
