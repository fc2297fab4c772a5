"""Measures built-in workloads and factories: beside a resident reference in short turns, or on their own."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import replace

from tuner._core.failures import Failed
from tuner._core.statistics import SURPRISE
from tuner._host.host import Host
from tuner._host.load import busy_seconds
from tuner._measure.interface import Measurement, Request, Sample
from tuner._measure.pairing.stopping_rule import TURN_SECONDS, UNSLICED_SECONDS
from tuner._measure.process.timeouts import deadline_for
from tuner._measure.scenario import LoopScenario
from tuner._measure.steps.session import Session
from tuner._measure.steps.side import Side
from tuner._space.plan import LaunchPlan

# A long step is stopped this often. Signalling many processes takes a while, so they get longer slices.
_SLICE_SECONDS = 0.05
_SLICE_SECONDS_A_PROCESS = 0.01
# A step is hopeless once it has taken this many seconds, plus this many of the baseline's steps.
_PATIENCE_SECONDS = 30
_PATIENCE_STEPS = 30
# Preparing and gating may take this many of the baseline's start-ups.
_PREPARING = 6


def _has_short_slices(pair: list[Side], group: list[Side]) -> bool:
    """Whether the pair is sliced about as it would be on its own. The group's shortest turn sets the slices' number."""
    own, everyone = ([side.session.step_seconds for side in sides] for sides in (pair, group))
    return max(own) > TURN_SECONDS and min(own) <= 2 * max(TURN_SECONDS, min(everyone))


class Interleaved:
    """Keeps the reference running between trials, unless a fresh pair is asked for."""

    def __init__(self, scenario: LoopScenario, host: Host, memory_room: float) -> None:
        self._scenario, self._host, self._memory_room = scenario, host, memory_room
        self._resident: Session | None = None
        self._start_seconds: float | None = None
        self._step_seconds = 0.0
        self._random = random.Random(0)

    def interleave(self, request: Request) -> Measurement:
        (outcome,) = self.interleave_group([request])
        if isinstance(outcome, Failed):
            raise outcome
        assert outcome is not None
        return outcome

    def interleave_group(self, requests: Sequence[Request]) -> Sequence[Measurement | Failed | None]:
        """A trial that fails in its turn leaves the others without a figure. At any other time, they go on."""
        first = requests[0]
        deadline = max(deadline_for(self._scenario, each, self._start_seconds, len(requests)) for each in requests)
        resident = self._resident
        if resident and (first.fresh or resident.plan != first.reference):
            self.close()
            resident = None
        self._resident = None
        reference = Side(first, resident or self._open(first.reference, deadline), is_reference=True)
        reference.session.deadline = deadline
        trials: list[Side] = []
        keeps_reference = not first.fresh
        try:
            # Once start-up is known to work, all sides import at the same time.
            if self._start_seconds is None:
                self._bring_up(reference)
            for request in requests:
                trials.append(Side(request, self._open(request.plan, deadline), is_reference=False))
                room = self._memory_room - reference.session.launch.memory
                trials[-1].session.launch.memory_room = room / len(requests)
            self._bring_up(*[side for side in (reference, *trials) if not side.session.ready])
            began = time.monotonic()
            try:
                self._take_turns([trial for trial in trials if not trial.failed], reference)
            except Failed:
                if reference.failed:
                    raise
                return [trial.failed for trial in trials]
            seconds = time.monotonic() - began
            outcomes = [self._outcome(trial, reference, seconds, len(trials)) for trial in trials]
            # A reference that is far slower than its own copy is cold or has stalled, and would flatter every trial.
            if first.plan == first.reference and isinstance(copy := outcomes[0], Measurement):
                keeps_reference &= copy.log_ratio > -SURPRISE
            return outcomes
        finally:
            for trial in trials:
                trial.session.close()
            if keeps_reference and reference.session.is_idle:
                self._resident = reference.session
            else:
                reference.session.close()

    def run_alone(self, plan: LaunchPlan, request: Request, reference: Sample | None) -> Measurement:
        session = self._open(plan, deadline_for(self._scenario, request, self._start_seconds))
        side = Side(replace(request, sliced=False), session, is_reference=False)
        try:
            self._bring_up(side)
            if side.failed:
                raise side.failed
            began = time.monotonic()
            self._take_turns([side], None)
            phases = {**session.phases, "measurement": time.monotonic() - began}
            sample = self._sample(side, side, prove=True)
        finally:
            session.close()
        return Measurement(sample, log=session.launch.log(), phases=phases)

    def close(self) -> None:
        if self._resident:
            self._resident.close()
        self._resident = None

    def _open(self, plan: LaunchPlan, deadline: float) -> Session:
        session = Session(self._scenario, self._host, plan, deadline)
        session.launch.memory_room = self._memory_room
        return session

    def _patience(self, plan: LaunchPlan) -> float:
        """How long a step may take before it counts as hopeless."""
        if self._start_seconds is None or plan.backend.compiles:
            return math.inf
        return _PATIENCE_SECONDS + _PATIENCE_STEPS * self._step_seconds

    def _preparing_patience(self, plan: LaunchPlan) -> float:
        """Capturing and quantising take minutes however short a step is, and the gate makes a dozen steps."""
        return math.inf if plan.backend.captures else self._patience(plan) + _PREPARING * (self._start_seconds or 0)

    def _bring_up(self, *sides: Side) -> None:
        for stage in (self._build, self._start, self._warm_up):
            for side in sides:
                if not side.failed:
                    with side.failing_alone():
                        stage(side)
                trials = [each for each in sides if not each.is_reference]
                if trials and all(trial.failed for trial in trials):
                    return

    def _build(self, side: Side) -> None:
        side.session.wait_until_built()

    def _start(self, side: Side) -> None:
        # Only the search has a cutoff, and only the finals before the confirmation are sliced.
        is_brief = side.request.cutoff is not None or side.request.sliced
        may_observe_early = is_brief and self._step_seconds > TURN_SECONDS
        side.session.start(self._preparing_patience(side.plan), may_observe_early=may_observe_early)

    def _warm_up(self, side: Side) -> None:
        side.session.warm_up(self._patience(side.plan))
        if self._start_seconds is None:
            self._start_seconds = time.monotonic() - side.session.launch.started_at
            self._step_seconds = side.session.step_seconds

    def _take_turn(self, side: Side, seconds: float, *, watch_cpus: bool) -> None:
        with side.blamed():
            while True:
                before = busy_seconds() if watch_cpus else {}
                if side.session.take_turn(side.turns, seconds, self._patience(side.plan)):
                    break
        for cpu, busy in busy_seconds().items() if watch_cpus else ():
            side.turns.busy[cpu] = side.turns.busy.get(cpu, 0) + busy - before.get(cpu, busy)

    def _may_stop_in_mid_step(self, sides: list[Side], reference: Side) -> bool:
        """A machine's speed changes within a long step. But a wait would pass unseen while its process is stopped."""
        return (
            max(side.session.step_seconds for side in sides) > TURN_SECONDS
            and self._scenario.may_pause_a_step
            and (self._scenario.never_waits or reference.session.never_waits)
            and not self._host.hardware.cpu_quota
            and all(side.session.can_be_sliced for side in sides)
        )

    def _slice_round(self, sides: list[Side]) -> list[Side]:
        """All turns at once, in alternating slices. Returns the sides whose turn gave nothing to count."""
        lengths = []
        for side in sides:
            steps = side.session.steps_in(TURN_SECONDS)
            side.session.order_steps(steps)
            lengths.append(steps * side.session.step_seconds)
        # Each turn is cut into as many slices as the others, so that all span the same moments.
        processes = max(len(side.session.launch.processes) for side in sides)
        count = math.ceil(min(lengths) / max(_SLICE_SECONDS, processes * _SLICE_SECONDS_A_PROCESS))
        for side, length in list(zip(sides, lengths, strict=True)) * 2 * count:
            with side.blamed():
                if side.session.run_slice(length / count):
                    break
        left = []
        for side in sides:
            with side.blamed():
                if not side.session.finish_turn(side.turns, self._patience(side.plan)):
                    left.append(side)
        return left

    def _take_turns(self, trials: list[Side], reference: Side | None) -> None:
        """Rounds of one turn each. A trial leaves once its ratio is known well enough."""
        order, number = [*trials, *([reference] if reference else [])], 0
        while trials:
            sliced = trials[0].request.sliced
            order = order[::-1] if number % 2 else self._random.sample(order, len(order))
            may_slice = sliced and reference and self._may_stop_in_mid_step(order, reference)
            left = self._slice_round(order) if may_slice else order
            for side in left:
                self._take_turn(side, TURN_SECONDS if sliced else UNSLICED_SECONDS, watch_cpus=not sliced)
            for trial in trials:
                is_fine = not {trial, reference} & {*left} and _has_short_slices([trial, reference or trial], order)
                trial.add_round(reference, self._scenario.objective, finely_sliced=is_fine)
            trials = [trial for trial in trials if not trial.is_done]
            order, number = [side for side in order if side in trials or side is reference], number + 1

    def _outcome(self, trial: Side, reference: Side, seconds: float, group: int) -> Measurement | Failed:
        session = trial.session
        if not trial.failed:
            with trial.failing_alone():
                sample = self._sample(trial, trial, prove=True)
        if trial.failed:
            return trial.failed
        beside = self._sample(reference, trial, prove=trial.request.fresh)
        session.close()
        phases = session.phases | {"import": session.phases["import"] / group, "measurement": seconds / group}
        return Measurement(sample, beside, pruned=trial.is_pruned, log=session.launch.log(), phases=phases)

    def _sample(self, side: Side, trial: Side, *, prove: bool) -> Sample:
        with side.blamed():
            sample = side.timed(self._scenario.objective, self._host, rounds=len(trial.rounds))
            return side.proved(sample, self._patience(side.plan)) if prove else sample
