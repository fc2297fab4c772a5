"""A trial or its reference in one measurement: its session, its turns, and the sample that they give."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

from tuner._core.failures import Cause, Failed
from tuner._core.objectives import StepObjective
from tuner._host.host import Host
from tuner._measure.interface import Request, Sample
from tuner._measure.pairing.stopping_rule import Rounds
from tuner._measure.steps.session import Session
from tuner._measure.steps.turns import Turns


class Side:
    def __init__(self, request: Request, session: Session, *, is_reference: bool) -> None:
        self.request, self.session, self.is_reference = request, session, is_reference
        self.plan = session.plan
        self.turns, self.rounds = Turns(), Rounds()
        self.failed: Failed | None = None
        self.is_done = self.is_pruned = False

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Failed as failed:
            # The sides share one deadline, which a slow trial can use up just before the reference's turn.
            shared = failed.failure.cause is Cause.TIMEOUT and bool(self.turns.seconds)
            failed.failure = replace(failed.failure, in_reference=self.is_reference and not shared)
            self.failed = failed
            raise

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """A trial's failure is kept in `failed`. The reference's ends the measurement."""
        try:
            with self.blamed():
                yield
        except Failed:
            if self.is_reference:
                raise

    def add_round(self, reference: "Side | None", objective: StepObjective, *, finely_sliced: bool) -> None:
        """Sets this trial's latest turn against the reference's, and decides whether it needs more."""
        rounds, request, sides = self.rounds, self.request, [self, *([reference] if reference else [])]
        costs = [objective.cost(side.turns.times(len(rounds))) for side in sides]
        rounds.log_ratios.append(math.log(costs[0] / costs[-1]))
        rounds.seconds += sum(side.turns.seconds[-1] for side in sides)
        rounds.finely_sliced &= finely_sliced
        self.is_pruned = bool(request.cutoff and rounds.clearly_above(request.cutoff))
        steps = min(side.turns.steps for side in sides[: 2 if objective.is_tail else 1])
        self.is_done = self.is_pruned or (steps >= request.least_steps and rounds.are_enough(request))

    def timed(self, objective: StepObjective, host: Host, *, rounds: int) -> Sample:
        """Of the first rounds only, since a reference goes on for as long as any trial of its group does."""
        session, turns, times = self.session, self.turns, self.turns.times(0, rounds)
        batches = [message.samples for message in session.ready]
        session.launch.look()
        return Sample(
            cost=objective.cost(times),
            throughput=times.samples / times.seconds,
            p50=times.percentile(50),
            p99=times.percentile(99),
            lateness=self.request.lateness(times),
            memory=session.launch.memory,
            batch=sum(batches) if self.plan.data_parallel else batches[0],
            training=session.ready[0].training,
            instance_cpus=[list(instance.cpus) for instance in session.launch.instances],
            timeline=[] if self.request.sliced else turns.timeline,
            utilisation={
                cpu: min(1.0, turns.busy[cpu] / sum(turns.seconds)) for cpu in host.hardware.cpus if cpu in turns.busy
            },
        )

    def proved(self, sample: Sample, patience: float) -> Sample:
        """The sample with what its processes were seen to run with."""
        request = self.request
        proof, warnings = self.session.prove(patience, survey=request.plan == request.reference)
        generated = proof.work.generation
        return replace(
            sample,
            applied=proof.summary(),
            reaches_onednn=proof.reaches_onednn,
            operators=self.session.profile(patience) if request.profile else {},
            warnings=warnings,
            error=proof.work.accuracy_error,
            fast_path=proof.fast_path,
            survey=proof.survey,
            unit=proof.work.unit,
            batch=sample.batch if proof.work.unit == "sample" else None,
            first_token=generated.first_token if generated else None,
            same_text=generated.same_text if generated else None,
        )
