"""Runs a trial and its reference one after the other, for work that cannot be paused or cannot run twice at once."""

import contextlib
import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tuner._core.failures import Cause, Failed
from tuner._core.statistics import SURPRISE
from tuner._measure.interface import Measurement, Request
from tuner._measure.pairing.first_runs import FirstRuns
from tuner._measure.pairing.runner import Role, Runner, Work
from tuner._measure.pairing.side import Side, blaming_the_reference
from tuner._measure.pairing.turns import bring_up, take_turns
from tuner._space.plan import LaunchPlan


class OneAtATime:
    """A fresh pair is two runs. Otherwise a run of the reference serves the trial before it and the one after it."""

    def __init__(self, work: Work[Any], first_runs: FirstRuns, clock: Callable[[], float]) -> None:
        self._work, self._first_runs, self._clock = work, first_runs, clock
        # The latest two runs of one reference, and whether nothing has run since.
        self._reference: LaunchPlan | None = None
        self._references: list[Runner] = []
        self._is_adjacent = False
        self._began = 0.0
        self._latest: Runner | None = None

    def measure(self, request: Request) -> Measurement:
        self._began, self._latest = self._clock(), None
        if request.holds:
            runner = self._run(request.plan, request, is_reference=False, after=None)
            return self._work.measurement(runner, runner, request)
        try:
            return self._pair(request)
        except Failed as failed:
            has_run_out = self._clock() - self._began >= (request.time_limit or math.inf)
            is_late = failed.failure.cause is Cause.TIMEOUT and has_run_out
            if not (is_late and self._latest and request.plan == request.reference):
                raise
            # One run of the baseline is enough to say how much time a study needs.
            return replace(self._work.measurement(self._latest, self._latest, request), pruned=True)

    def _pair(self, request: Request) -> Measurement:
        if request.fresh or request.reference != self._reference:
            self._reference, self._references, self._is_adjacent = request.reference, [], False
        if request.reference_first and not self._references:
            self._run_reference(request, None)
        was_adjacent, self._is_adjacent = self._is_adjacent, False
        # The latest run of the reference may have stalled, and would then hide that the trial has too.
        earlier = min(self._references, key=lambda runner: runner.cost, default=None)
        trial = self._run_warm(request.plan, request, is_reference=False, after=earlier)
        if not was_adjacent or self._disagree():
            self._run_reference(request, trial)
        latest, costs = self._references[-1], [runner.cost for runner in self._references]
        measurement = self._work.measurement(trial, latest, request)
        # A stall only ever adds time.
        usual = min(costs) if self._disagree() else math.sqrt(costs[0] * costs[-1])
        if request.fresh:
            self._reference = None
        assert measurement.sample and measurement.reference
        return replace(
            measurement,
            sample=replace(measurement.sample, first_run=self._first_runs.factor(request.plan)),
            reference=replace(measurement.reference, cost=measurement.reference.cost * usual / latest.cost),
        )

    def _disagree(self) -> bool:
        return abs(math.log(self._references[0].cost / self._references[-1].cost)) > SURPRISE

    def _run_reference(self, request: Request, after: Runner | None) -> None:
        with blaming_the_reference():
            runner = self._run_warm(request.reference, request, is_reference=True, after=after)
        self._references, self._is_adjacent = [*self._references[-1:], runner], True

    def _run_warm(self, plan: LaunchPlan, request: Request, *, is_reference: bool, after: Runner | None) -> Runner:
        first_runs = self._first_runs
        may_be_cold = first_runs.are_untested or first_runs.expects_cold(plan)
        # A run that is cut off would leave its cache unfilled.
        first = self._run(plan, replace(request, cutoff=None) if may_be_cold else request, is_reference, after)
        slowdown = first.cost / after.cost / (request.expected or math.inf) if after and not is_reference else 1
        if not (first_runs.doubts(plan, slowdown) or may_be_cold):
            return first
        for _ in range(first_runs.most_repeats):
            again = self._run(plan, request, is_reference, after)
            if first_runs.second_counts(plan, first.cost / again.cost):
                return again
        return first

    def _run(self, plan: LaunchPlan, request: Request, is_reference: bool, after: Runner | None) -> Runner:
        request = request.after(self._clock() - self._began)
        runner: Runner = self._work.open(Role(plan, [request], is_reference, False, after))
        with contextlib.closing(runner):
            side = Side(request, runner, is_reference=False)
            bring_up([side], None, math.inf)
            if not side.failed and take_turns(self._work, [side], None, random.Random(0)):
                runner.prove(request)
        if side.failed:
            raise side.failed
        self._latest = runner
        return runner
