"""Measures built-in workloads and factories: beside a resident reference in short turns, or on their own."""

import contextlib
import math
import random
import time
from collections.abc import Iterator
from dataclasses import replace

from tuner._core.failures import Cause, Failed
from tuner._host.host import Host
from tuner._host.load import busy_seconds
from tuner._measure.interface import Measurement, Request, Sample
from tuner._measure.pairing.stopping_rule import TURN_SECONDS, UNSLICED_SECONDS, Rounds
from tuner._measure.process.timeouts import deadline_for
from tuner._measure.scenario import LoopScenario
from tuner._measure.steps.session import Session
from tuner._measure.steps.turns import Turns
from tuner._space.plan import LaunchPlan

# A long step is stopped this often. Signalling many processes takes a while, so they get longer slices.
_SLICE_SECONDS = 0.05
_SLICE_SECONDS_A_PROCESS = 0.01
# A step is hopeless once it has taken this many seconds, plus this many of the baseline's steps.
_PATIENCE_SECONDS = 30
_PATIENCE_STEPS = 30
# Preparing and gating may take this many of the baseline's start-ups.
_PREPARING = 6


class _Side:
    """A plan and its turns."""

    def __init__(self, plan: LaunchPlan, session: Session, *, is_reference: bool) -> None:
        self.plan, self.session, self.is_reference, self.turns = plan, session, is_reference, Turns()

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Failed as failed:
            # The sides share one deadline, which a slow trial can use up just before the reference's turn.
            shared = failed.failure.cause is Cause.TIMEOUT and bool(self.turns.seconds)
            failed.failure = replace(failed.failure, in_reference=self.is_reference and not shared)
            raise


class Interleaved:
    """Keeps the reference running between trials, unless a fresh pair is asked for."""

    def __init__(self, scenario: LoopScenario, host: Host, memory_room: float) -> None:
        self._scenario, self._host, self._memory_room = scenario, host, memory_room
        self._resident: Session | None = None
        self._start_seconds: float | None = None
        self._step_seconds = 0.0
        self._random = random.Random(0)

    def interleave(self, request: Request) -> Measurement:
        deadline = deadline_for(self._scenario, request, self._start_seconds)
        resident = self._resident
        if resident and (request.fresh or resident.plan != request.reference):
            self.close()
            resident = None
        self._resident = None
        reference = _Side(request.reference, resident or self._open(request.reference, deadline), is_reference=True)
        reference.session.deadline = deadline
        trial, keep_reference = None, False
        try:
            # Once start-up is known to work, a pair imports at the same time.
            if self._start_seconds is None:
                self._bring_up(reference)
                keep_reference = True
            trial = _Side(request.plan, self._open(request.plan, deadline), is_reference=False)
            trial.session.launch.memory_room = self._memory_room - reference.session.launch.memory
            self._bring_up(*[side for side in (reference, trial) if not side.session.ready])
            keep_reference = not request.fresh
            began = time.monotonic()
            pruned = self._take_turns([trial, reference], request)
            phases = {**trial.session.phases, "measurement": time.monotonic() - began}
            sample = self._sample(trial, request, prove=True)
            beside = self._sample(reference, request, prove=request.fresh)
            trial.session.close()
            return Measurement(sample, beside, pruned=pruned, log=trial.session.launch.log(), phases=phases)
        except Failed:
            keep_reference = keep_reference and reference.session.launch.is_open and not reference.session.owes_reply
            raise
        finally:
            if trial:
                trial.session.close()
            if keep_reference:
                self._resident = reference.session
            else:
                reference.session.close()

    def run_alone(self, plan: LaunchPlan, request: Request, reference: Sample | None) -> Measurement:
        side = _Side(
            plan, self._open(plan, deadline_for(self._scenario, request, self._start_seconds)), is_reference=False
        )
        try:
            self._bring_up(side)
            began = time.monotonic()
            self._take_turns([side], replace(request, sliced=False))
            phases = {**side.session.phases, "measurement": time.monotonic() - began}
            sample = self._sample(side, request, prove=True)
        finally:
            side.session.close()
        return Measurement(sample, log=side.session.launch.log(), phases=phases)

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

    def _bring_up(self, *sides: _Side) -> None:
        for side in sides:
            with side.blamed():
                side.session.start(self._preparing_patience(side.plan))
        for side in sides:
            with side.blamed():
                side.session.warm_up(self._patience(side.plan))
                if self._start_seconds is None:
                    self._start_seconds = time.monotonic() - side.session.launch.started_at
                    self._step_seconds = side.session.step_seconds

    def _take_turn(self, side: _Side, seconds: float, *, watch_cpus: bool) -> None:
        with side.blamed():
            while True:
                before = busy_seconds() if watch_cpus else {}
                if side.session.take_turn(side.turns, seconds, self._patience(side.plan)):
                    break
        for cpu, busy in busy_seconds().items() if watch_cpus else ():
            side.turns.busy[cpu] = side.turns.busy.get(cpu, 0) + busy - before.get(cpu, busy)

    def _may_stop_in_mid_step(self, trial: _Side, reference: _Side) -> bool:
        """A machine's speed changes within a long step. But a wait would pass unseen while its process is stopped."""
        sessions = trial.session, reference.session
        return (
            max(session.step_seconds for session in sessions) > TURN_SECONDS
            and self._scenario.may_pause_a_step
            and (self._scenario.never_waits or reference.session.never_waits)
            and not self._host.hardware.cpu_quota
            and all(session.can_be_sliced for session in sessions)
        )

    def _slice_round(self, sides: list[_Side]) -> list[_Side]:
        """Both turns at once, in alternating slices. Returns the sides whose turn gave nothing to count."""
        lengths = []
        for side in sides:
            steps = side.session.steps_in(TURN_SECONDS)
            side.session.order_steps(steps)
            lengths.append(steps * side.session.step_seconds)
        # Each turn is cut into as many slices as the other, so that both span the same moments.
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

    def _take_turns(self, sides: list[_Side], request: Request) -> bool:
        """Rounds of one turn each, until the ratio is known well enough. True if the trial was cut short."""
        seconds = TURN_SECONDS if request.sliced else UNSLICED_SECONDS
        order, objective = list(sides), self._scenario.objective
        rounds = Rounds()
        while True:
            order = order[::-1] if len(rounds) % 2 else self._random.sample(order, len(order))
            left = self._slice_round(order) if request.sliced and self._may_stop_in_mid_step(*sides) else order
            for side in left:
                self._take_turn(side, seconds, watch_cpus=not request.sliced)
            costs = [objective.cost(side.turns.times(len(rounds))) for side in sides]
            rounds.log_ratios.append(math.log(costs[0] / costs[-1]))
            rounds.seconds += sum(side.turns.seconds[-1] for side in sides)
            rounds.finely_sliced &= not left
            if request.cutoff and rounds.clearly_above(request.cutoff):
                return True
            steps = min(side.turns.steps for side in sides[: 2 if objective.is_tail else 1])
            if rounds.are_balanced and steps >= request.least_steps and (rounds.are_enough or not request.sliced):
                return False

    def _sample(self, side: _Side, request: Request, *, prove: bool) -> Sample:
        session, turns, times = side.session, side.turns, side.turns.times()
        batches = [message.samples for message in session.ready]
        with side.blamed():
            session.launch.look()
            sample = Sample(
                cost=self._scenario.objective.cost(times),
                throughput=times.samples / times.seconds,
                p50=times.percentile(50),
                p99=times.percentile(99),
                lateness=request.lateness(times),
                memory=session.launch.memory,
                batch=sum(batches) if side.plan.data_parallel else batches[0],
                training=session.ready[0].training,
                instance_cpus=[list(instance.cpus) for instance in session.launch.instances],
                timeline=[] if request.sliced else turns.timeline,
                utilisation={
                    cpu: min(1.0, turns.busy[cpu] / sum(turns.seconds))
                    for cpu in self._host.hardware.cpus
                    if cpu in turns.busy
                },
            )
            if not prove:
                return sample
            patience = self._patience(side.plan)
            proof, warnings = session.prove(patience, survey=request.plan == request.reference)
            operators = side.session.profile(patience) if request.profile else {}
        generated = proof.work.generation
        return replace(
            sample,
            applied=proof.summary(),
            reaches_onednn=proof.reaches_onednn,
            operators=operators,
            warnings=warnings,
            error=proof.work.accuracy_error,
            fast_path=proof.fast_path,
            survey=proof.survey,
            unit=proof.work.unit,
            batch=sample.batch if proof.work.unit == "sample" else None,
            first_token=generated.first_token if generated else None,
            same_text=generated.same_text if generated else None,
        )
