"""Keeps trials and their reference alive at once, and lets them take turns."""

import contextlib
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuner._core.failures import Failed
from tuner._core.statistics import SURPRISE
from tuner._measure.interface import Measurement, Purpose, Request
from tuner._measure.pairing.first_runs import FirstRuns
from tuner._measure.pairing.runner import Role, Runner, Work
from tuner._measure.pairing.shared_costs import SharedCosts
from tuner._measure.pairing.side import Side, blaming_the_reference
from tuner._measure.pairing.turns import bring_up, take_turns
from tuner._measure.pairing.yardstick import Yardstick, is_far_ahead
from tuner._space.plan import LaunchPlan

# None stands for a trial that got no figure through no fault of its own.
Outcome = Measurement | Failed | None


class Together:
    """The reference stays for the next measurement where the work allows it, unless a fresh pair is asked for."""

    def __init__(self, work: Work[Any], memory_room: float, first_runs: FirstRuns) -> None:
        self._work, self._memory_room, self._first_runs = work, memory_room, first_runs
        self._kept: tuple[LaunchPlan, Runner] | None = None
        self._shuffler, self._shared_costs = random.Random(0), SharedCosts()
        self._yardstick: Yardstick | None = None
        self._may_replace_baseline = work.checks_its_own_answers

    def measure(self, requests: Sequence[Request]) -> list[Outcome]:
        """It raises `Failed` if the reference failed."""
        if not (self._may_replace_baseline and all(each.purpose is Purpose.TRIAL for each in requests)):
            return self._measure(requests)
        yardstick = self._yardstick
        try:
            outcomes = self._measure(list(map(yardstick.in_place_of_the_baseline, requests)) if yardstick else requests)
        except Failed:
            if yardstick is None:
                raise
            self._may_replace_baseline, self._shared_costs = False, SharedCosts()
            return self._measure(requests)
        lowest = 0.0
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Measurement):
                outcomes[index] = told = yardstick.beside_the_baseline(outcome) if yardstick else outcome
                if is_far_ahead(outcome) and outcome.log_ratio < lowest and told.sample and told.reference:
                    lowest, self._shared_costs = outcome.log_ratio, SharedCosts()
                    self._yardstick = Yardstick(requests[index].plan, told.sample.cost, told.reference)
        return outcomes

    def close(self) -> None:
        if self._kept:
            self._kept[1].close()
        self._kept = None

    def _measure(self, requests: Sequence[Request]) -> list[Outcome]:
        outcomes = self._once(requests)
        if self._kept and self._shared_costs.mislead(requests, outcomes):
            self.close()
            outcomes = self._once(requests)
        return [
            self._looked_at_again(request, outcome) if isinstance(outcome, Measurement) else outcome
            for request, outcome in zip(requests, outcomes, strict=True)
        ]

    def _looked_at_again(self, request: Request, first: Measurement) -> Outcome:
        first_runs, ratio = self._first_runs, math.exp(first.log_ratio)
        doubts_reference = first_runs.doubts(request.reference, 1)
        if request.plan == request.reference:
            # The copy started later, and so is the reference's second run.
            first_runs.second_counts(request.plan, 1 / ratio)
            # If it was the copy that stalled, that may have hidden a cold reference.
            doubts_reference = abs(first.log_ratio) > SURPRISE
        is_doubtful = first_runs.doubts(request.plan, ratio / (request.expected or math.inf))
        if not (is_doubtful or doubts_reference):
            return first
        if doubts_reference:
            self.close()
        for _ in range(first_runs.most_repeats):
            (again,) = self._once([request])
            if not isinstance(again, Measurement):
                return first if again is None or again.failure.is_passing else again
            if doubts_reference or first_runs.second_counts(request.plan, ratio / math.exp(again.log_ratio)):
                return again
        return first

    def _once(self, requests: Sequence[Request]) -> list[Outcome]:
        work, first = self._work, requests[0]
        reference = self._reference(requests)
        try:
            with contextlib.ExitStack() as stack:
                if not work.has_run:
                    bring_up([], reference, self._memory_room)
                trials = []
                for request in requests:
                    runner = stack.enter_context(
                        contextlib.closing(work.open(Role(request.plan, requests, False, True)))
                    )
                    trials.append(Side(request, runner, is_reference=False))
                bring_up(trials, reference, self._memory_room)
                warm = [trial for trial in trials if not trial.failed]
                if not (warm and take_turns(work, warm, reference, self._shuffler)):
                    return [trial.failed for trial in trials]
                for side in (*warm, reference):
                    with side.blamed():
                        side.runner.prove(side.request)
            return [self._outcome(trial, reference) for trial in trials]
        finally:
            if reference.runner.can_be_kept and not first.fresh:
                self._kept = first.reference, reference.runner
            else:
                reference.runner.close()

    def _reference(self, requests: Sequence[Request]) -> Side:
        first, kept = requests[0], self._kept
        if kept and kept[0] == first.reference and not first.fresh:
            self._kept = None
            kept[1].renew(requests)
            return Side(first, kept[1], is_reference=True, is_warm=True, shares_deadline=True)
        self.close()
        with blaming_the_reference():
            runner = self._work.open(Role(first.reference, requests, True, True))
        return Side(first, runner, is_reference=True, shares_deadline=True)

    def _outcome(self, trial: Side, reference: Side) -> Outcome:
        if not trial.failed:
            with trial.blamed():
                measurement = self._work.measurement(trial.runner, reference.runner, trial.request)
                return replace(measurement, pruned=trial.rounds.is_pruned)
        return trial.failed
