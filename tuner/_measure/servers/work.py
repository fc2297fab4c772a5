"""Servers: their first launch, and the samples that their windows of load give."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.host import Host
from tuner._measure.interface import LoadPoint, Measurement, Request, Sample, Watch
from tuner._measure.pairing.runner import Role, Work
from tuner._measure.pairing.stopping_rule import Round
from tuner._measure.scenario import Scenario
from tuner._measure.servers.replies import ExpectedReplies
from tuner._measure.servers.requests_file import read_bodies
from tuner._measure.servers.runner import ServerRunner
from tuner._measure.servers.server import Server
from tuner._measure.steps.run import Setup
from tuner._measure.watch.diagnosis import Examination
from tuner._measure.watch.held import HeldRun
from tuner._space.plan import LaunchPlan
from tuner._worker.facts import ModelSurvey

_NO_MODEL = ModelSurvey(False, False, False, can_guard=False)
_WATCH_SECONDS = 5.0
# The first guess at a rate is seldom too low by more than this.
_GUESS_MARGIN = 1.1
# The generator has one thread. It holds the rate back if it is this busy, or this share of the limit behind.
_BUSY_GENERATOR = 0.8
_LAGGING_SHARE = 0.3
_GENERATOR_BOUND = StudyWarning(
    WarningKind.GENERATOR_BOUND,
    "The load generator was the bottleneck: it could not send the requests on time. The server may take more.",
)


class ServerWork(Work[ServerRunner]):
    def __init__(self, scenario: Scenario, host: Host, memory_room: float) -> None:
        self._scenario, self._bodies = scenario, read_bodies(scenario.job.requests)
        self._setup = Setup(scenario, host, memory_room)
        self._expected, self._seeds, self._seed = ExpectedReplies(), itertools.count(1), 0
        self._survey: ModelSurvey | None = None
        self._first: ServerRunner | None = None
        self._held: HeldRun | None = None

    def watch(self, request: Request) -> Watch:
        examination = Examination(self._setup)
        first = self._first = self._runner(request.reference, request, is_first=True, watches=True)
        server = first.server
        first.start()
        if server.run.processes:
            server.keep_busy(min(_WATCH_SECONDS, request.watch_seconds))
        self._expected.learn(server.replies)
        server.hold()
        self._held, report = HeldRun.of(server.run), server.run.report
        self._take(report.evidence.survey if report else None, request.reference)
        return Watch(self._survey, examination.diagnosis(server.run, self._held, None))

    def held(self, request: Request) -> HeldRun | None:
        if not self._survey:
            self.watch(request)
        return self._held

    def close(self) -> None:
        """Ends the first launch, and keeps for later ones only the files that it made before its first call."""
        first, self._first, self._held = self._first, None, None
        if first:
            first.close()
            first_calls = [process.progress.first_call_at for process in first.server.run.processes.values()]
            self._scenario.protection.prune_kept(min(first_calls, default=-math.inf))

    def begin(self, request: Request) -> None:
        # The search's trials all meet the same bursts, and each fresh pair its own.
        self._seed = next(self._seeds) if request.fresh or request.holds else 0
        if not self._survey:
            self._look(request)
        self.close()
        baseline = self._expected.teacher
        if baseline and (request.reference != baseline or not request.reference_first):
            with contextlib.closing(self._runner(baseline, request)) as second:
                second.warm()

    def takes_turns(self, request: Request) -> bool:
        return self._scenario.runs_copies_at_once

    def open(self, role: Role[ServerRunner]) -> ServerRunner:
        return self._runner(role.plan, role.requests[0])

    def round(self, trial: ServerRunner, reference: ServerRunner | None, pace: None) -> Round:
        if trial.is_settled and (reference is None or reference.is_settled):
            return Round(is_last=True)
        if reference and reference.was_kept and not trial.windows:
            return Round(math.log(trial.cost / reference.cost / _GUESS_MARGIN), is_last=False)
        return Round(is_last=False)

    def measurement(self, trial: ServerRunner, reference: ServerRunner, request: Request) -> Measurement:
        log = trial.server.launch.log()
        if not request.holds:
            return Measurement(self._sample(trial), self._sample(reference), log=log)
        assert trial.search is not None
        point = trial.held or trial.search.points[-1]
        sample = replace(self._sample(trial, point), throughput=point.rate if trial.held else 0.0)
        sample = replace(sample, lateness=(point.late, point.requests))
        return Measurement(sample, sample, log=log)

    def _look(self, request: Request) -> None:
        """A first launch makes the downloads, gives the replies to compare with, and shows the model."""
        self._expected.teacher = baseline = request.baseline or request.reference
        self._first = self._runner(baseline, request, is_first=True)
        self._first.warm()
        self._take(self._first.evidence.survey, baseline)

    def _take(self, survey: ModelSurvey | None, baseline: LaunchPlan) -> None:
        self._survey, self._expected.teacher = survey or _NO_MODEL, baseline
        self._expected.are_rough = self._survey.dtype in ("bf16", "fp16")

    def _runner(self, plan: LaunchPlan, request: Request, **first: bool) -> ServerRunner:
        server = Server(self._setup, plan, self._bodies, **first)
        return ServerRunner(server, self._scenario.job, request, self._expected, self._seed)

    def _sample(self, runner: ServerRunner, point: LoadPoint | None = None) -> Sample:
        search, launch = runner.search, runner.server.launch
        assert search is not None
        point = point or max(search.within_limit, key=lambda each: each.rate, default=search.points[0])
        return replace(
            runner.evidence,
            cost=runner.cost,
            throughput=search.rate,
            unit="request",
            p50=point.p50,
            p99=point.p99,
            memory=launch.memory,
            start_seconds=runner.server.run.start_seconds,
            instance_cpus=[list(instance.cpus) for instance in launch.instances],
            warnings=(*runner.evidence.warnings, *self._warnings(search.points[1:])),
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
