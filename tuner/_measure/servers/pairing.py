"""Measures a server beside its reference. A pause would become latency, so whole windows of load alternate."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from tuner._core.failures import Cause, Failed
from tuner._core.judge import WrongAnswer
from tuner._core.tolerance import Tolerance, is_lossy
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.host import Host
from tuner._measure.interface import LoadPoint, Measurement, Request, Sample
from tuner._measure.pairing.sequential import Sequential
from tuner._measure.scenario import Scenario
from tuner._measure.scripts.run import Setup
from tuner._measure.servers.rate import LEAST_SHARE, RateSearch
from tuner._measure.servers.replies import ExpectedReplies
from tuner._measure.servers.requests_file import read_bodies
from tuner._measure.servers.server import Server
from tuner._space.plan import LaunchPlan
from tuner._worker.protocol import ModelSurvey

_NO_MODEL = ModelSurvey(False, False, False, can_guard=False)
# Seconds to start and warm up without --trial-timeout, and where the model is compiled or converted first.
_START_SECONDS = 300.0
_COMPILE_SECONDS = 1800.0
# The fewest and the most windows for each side: in the search, and on fresh processes.
_WINDOWS = {False: (1, 3), True: (2, 4)}
# The first guess at a rate is seldom too low by more than this.
_GUESS_MARGIN = 1.1
# The generator has one thread. It holds the rate back if it is this busy, or this share of the limit behind.
_BUSY_GENERATOR = 0.8
_LAGGING_SHARE = 0.3
_CURVE_SHARES = (0.5, 0.8, 1.2)
_GENERATOR_BOUND = StudyWarning(
    WarningKind.GENERATOR_BOUND,
    "The load generator was the bottleneck: it could not send the requests on time. The server may take more.",
)


class _Side:
    def __init__(self, server: Server, *, is_reference: bool) -> None:
        self.server, self.is_reference = server, is_reference
        self.search: RateSearch | None = None
        self.evidence = Sample(1.0)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        try:
            self.server.wake()
            yield
            self.server.rest()
        except Failed as failed:
            failed.failure = replace(failed.failure, in_reference=self.is_reference)
            raise


class ServerPairing:
    def __init__(self, scenario: Scenario, host: Host, memory_room: float) -> None:
        job = self._job = scenario.job
        self._bodies, self._protection = read_bodies(job.requests), scenario.protection
        self._setup = Setup(scenario, host, memory_room)
        self._expected, self._seeds = ExpectedReplies(), itertools.count()
        self._together, self._sequential = scenario.interleaves, Sequential(self._alone)
        self._survey: ModelSurvey | None = None
        # The plan whose next launch still teaches which fields of a reply vary between processes.
        self._teacher: LaunchPlan | None = None
        self._resident: _Side | None = None
        self._seed, self._limit = 0, math.inf

    def measure(self, request: Request) -> Measurement:
        self._limit = time.monotonic() + (math.inf if request.time_limit is None else request.time_limit)
        # The search's trials all meet the same bursts, and each fresh pair its own.
        self._seed = next(self._seeds) + 1 if request.fresh or request.holds else 0
        self._look(request)
        if request.holds:
            return self._hold(request, request.holds)
        return self._side_by_side(request) if self._together else self._sequential.measure(request)

    def close(self) -> None:
        self._drop_resident()

    def _look(self, request: Request) -> None:
        """A first launch makes the downloads, gives the replies to compare with, and shows the model."""
        if self._survey:
            return
        self._teacher = baseline = request.baseline or request.reference
        with contextlib.closing(Server(self._setup, baseline, self._bodies, is_first=True)) as server:
            side = _Side(server, is_reference=True)
            self._bring_up(side)
            first_calls = [process.progress.first_call_at for process in server.run.processes.values()]
        self._protection.prune_kept(min(first_calls, default=-math.inf))
        self._survey, self._teacher = side.evidence.survey or _NO_MODEL, baseline
        self._together &= not self._protection.uses_real_files
        if request.reference != baseline or not request.reference_first:
            with contextlib.ExitStack() as stack:
                self._bring_up(self._start(baseline, stack, is_reference=True))

    def _start(self, plan: LaunchPlan, stack: contextlib.ExitStack, *, is_reference: bool = False) -> _Side:
        server = stack.enter_context(contextlib.closing(Server(self._setup, plan, self._bodies)))
        return _Side(server, is_reference=is_reference)

    def _bring_up(self, *sides: _Side) -> None:
        for side in sides:
            server, backend = side.server, side.server.plan.backend
            seconds = _COMPILE_SECONDS if backend.compiles or backend.captures else _START_SECONDS
            with side.turn():
                server.deadline = min(self._limit, time.monotonic() + (self._job.trial_timeout or seconds))
                server.await_answer()
                server.warm_up()
                server.deadline = self._limit
                proof, applied, warnings = server.prove()
                side.evidence = Sample(
                    1.0,
                    applied=applied,
                    warnings=warnings,
                    fast_path=proof.fast_path if proof else None,
                    survey=proof.survey if proof else None,
                    # A reply with other text is a wrong one.
                    same_text=True if proof and proof.work.generation else None,
                )
                if server.plan == self._teacher:
                    self._expected.learn(server.replies)
                    self._teacher = None
                self._compare(side)

    def _compare(self, side: _Side) -> None:
        server, plan = side.server, side.server.plan
        tolerance = Tolerance(self._job.tolerance, is_lossy(plan.env | plan.placeholders))
        replies, server.replies = server.replies, []
        try:
            error = self._expected.error_of(replies, tolerance)
        except WrongAnswer as wrong:
            raise server.launch.failed(Cause.ACCURACY, str(wrong)) from None
        if error is not None:
            side.evidence = replace(side.evidence, error=max(error, side.evidence.error or 0))

    def _side_by_side(self, request: Request) -> Measurement:
        if self._resident and (request.fresh or self._resident.server.plan != request.reference):
            self._drop_resident()
        with contextlib.ExitStack() as for_reference, contextlib.ExitStack() as for_trial:
            resident, self._resident = self._resident, None
            reference = resident or self._start(request.reference, for_reference, is_reference=True)
            for_reference.callback(reference.server.close)
            reference.server.deadline = self._limit
            try:
                trial = self._start(request.plan, for_trial)
                self._bring_up(*[side for side in (reference, trial) if side is not resident])
                if resident and resident.search:
                    with resident.turn():
                        resident.search.follow_drift()
                sides = [side for side in (reference, trial) if not side.search]
                is_pruned = self._search(sides if request.reference_first else sides[::-1], request, reference.search)
                return self._measurement(trial, self._sample(reference), is_pruned)
            finally:
                if reference.search and reference.server.launch.is_open and not request.fresh:
                    self._resident = reference
                    for_reference.pop_all()

    def _alone(self, plan: LaunchPlan, request: Request, reference: Sample | None) -> Measurement:
        with contextlib.ExitStack() as stack:
            side = self._start(plan, stack)
            self._bring_up(side)
            return self._measurement(side, None, self._search([side], request, None))

    def _search(self, sides: list[_Side], request: Request, known: RateSearch | None) -> bool:
        """True if the trial was cut short."""
        searches = []
        for side in sides:
            with side.turn():
                side.search = RateSearch(side.server, request.late_after, self._seed)
                searches.append(side.search)
        if known and request.cutoff and _GUESS_MARGIN * searches[0].rate * request.cutoff < known.rate:
            return True
        fewest, most = _WINDOWS[request.fresh]
        order = list(zip(sides, searches, strict=True))
        for count in range(most):
            for side, search in order[:: -1 if count % 2 else 1]:
                if not search.is_hopeless and (count < fewest or not search.is_settled):
                    with side.turn():
                        search.step()
        return False

    def _hold(self, request: Request, rate: float) -> Measurement:
        self._drop_resident()
        with contextlib.ExitStack() as stack:
            side = self._start(request.plan, stack)
            self._bring_up(side)
            search = side.search = RateSearch(side.server, request.late_after, self._seed)
            held = search.hold(rate)
            for share in _CURVE_SHARES if held else ():
                search.sample_at(share * (held.rate if held else 0))
            point = held or search.points[-1]
            sample = replace(self._sample(side, point), throughput=point.rate if held else 0.0)
            sample = replace(sample, lateness=(point.late, point.requests))
            return Measurement(sample, sample, log=side.server.launch.log())

    def _measurement(self, side: _Side, reference: Sample | None, is_pruned: bool) -> Measurement:
        return Measurement(self._sample(side), reference, pruned=is_pruned, log=side.server.launch.log())

    def _sample(self, side: _Side, point: LoadPoint | None = None) -> Sample:
        search, launch = side.search, side.server.launch
        assert search is not None
        with side.turn():
            self._compare(side)
        point = point or max(search.within_limit, key=lambda each: each.rate, default=search.points[0])
        return replace(
            side.evidence,
            # Where no rate meets the limit, a gain over the lowest one looked for is a lower bound.
            cost=1 / max(search.rate, LEAST_SHARE * search.capacity, 1e-9),
            throughput=search.rate,
            unit="request",
            p50=point.p50,
            p99=point.p99,
            memory=launch.memory,
            instance_cpus=[list(instance.cpus) for instance in launch.instances],
            warnings=(*side.evidence.warnings, *self._warnings(search.points[1:])),
            survey=self._survey,
            curve=sorted(search.points, key=lambda each: each.rate),
        )

    def _warnings(self, points: list[LoadPoint]) -> Iterator[StudyWarning]:
        if any(each.generator_cpus > _BUSY_GENERATOR for each in points) or (
            points and all(each.lag > _LAGGING_SHARE * each.p99 and each.late for each in points)
        ):
            yield _GENERATOR_BOUND
        if varying := ", ".join(sorted(self._expected.varying)[:5]):
            text = f"The baseline's replies differ from one another in {varying}, so that was not compared."
            yield StudyWarning(WarningKind.UNCOMPARED, text)

    def _drop_resident(self) -> None:
        if self._resident:
            self._resident.server.close()
        self._resident = None
