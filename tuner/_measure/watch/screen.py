"""Screens the model's settings: forks of the watched process replay a sample of its calls, and take turns at that."""

import contextlib
import itertools
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tuner._core.failures import Cause, Failed
from tuner._measure import int8_models
from tuner._measure.interface import Measurement, Request, Sample
from tuner._measure.job import Job
from tuner._measure.pairing.runner import Role, Runner, Work
from tuner._measure.pairing.stopping_rule import TURN_SECONDS, Round
from tuner._measure.watch.held import HeldRun
from tuner._runtime.base.tolerance import TOLERANCE
from tuner._runtime.options import MODEL_VARIABLES
from tuner._space.checks import mismatches
from tuner._space.plan import LaunchPlan
from tuner._space.proof import Proof
from tuner._worker.facts import Limit
from tuner._worker.protocol import Go, Profile, Prove

# A fork that gives no sign for this long has hung, unless it is preparing its model.
_SILENT_SECONDS = 60.0
_PREPARING_SECONDS = 900.0
_PROFILING_SECONDS = 12.0
# The time limit is for preparing. Turns get this share of it more, so that a late fork costs the others nothing.
_OVERTIME = 0.25
# Warm-up is over when a pass is no longer this much quicker than the last.
_SETTLED = 1.15
_MOST_WARM_PASSES = 4
_RANKED = ("TUNE_BACKEND", "TUNE_DTYPE", "TUNE_STREAMS")


class ForkRunner(Runner):
    def __init__(self, held: HeldRun, plan: LaunchPlan, variables: dict[str, str], request: Request) -> None:
        self._held, self._plan, self._fork = held, plan, held.fork(variables)
        self.turns: list[float] = []
        self.seconds = 0.0
        self.proof: Proof | None = None
        self.renew([request])

    @property
    def cost(self) -> float:
        return math.fsum(self.turns) / len(self.turns)

    @property
    def can_be_kept(self) -> bool:
        return bool(self.turns) and self._fork.is_waiting

    @property
    def operators(self) -> dict[str, float]:
        return self._fork.operators or {}

    def renew(self, requests: Sequence[Request]) -> None:
        limit = requests[0].time_limit or math.inf
        self.turns, self._ready_by = [], time.monotonic() + limit
        self._deadline = self._ready_by + _OVERTIME * limit

    def load(self) -> None:
        """Preparing is mostly one thread's work, so several forks do it at once."""
        self._await(min(_PREPARING_SECONDS, self._ready_by - time.monotonic()))

    def warm(self) -> None:
        self._held.pause()
        self._ask(Go(1))
        previous = math.inf
        for _ in range(_MOST_WARM_PASSES):
            seconds = self._timed_pass()
            if previous < _SETTLED * seconds or not (self._plan.backend.captures or self._plan.backend.compiles):
                break
            previous = seconds

    def turn(self, pace: None) -> Iterator[None]:
        self.turns.append(self._timed_pass())
        yield

    def prove(self, request: Request) -> None:
        if request.profile:
            self._ask(Profile())
        if not self._plan.changes_model:
            return
        self._ask(Prove(trace_step=False, survey_model=False))
        assert self._fork.report is not None
        self.proof = Proof(**vars(self._fork.report.evidence))
        # The other settings come along where they can, and must not count against the backend where they cannot.
        of_the_model = LaunchPlan(env={name: text for name, text in self._plan.env.items() if name in _RANKED})
        for mismatch in mismatches(of_the_model, self._held.run.launch.instances[0], self.proof, memory_bound=False):
            raise Failed(Cause.MISMATCH, mismatch)

    def limit(self, threads: int) -> Limit | None:
        """It leaves the fork with that many threads."""
        self._ask(Prove(trace_step=False, survey_model=False, peak_threads=threads))
        return self._fork.report.evidence.work.limit if self._fork.report else None

    def close(self) -> None:
        self._held.signal(self._fork.pid, signal.SIGKILL)

    def _timed_pass(self) -> float:
        self._fork.laps = []
        self._ask(Go(1, until=time.monotonic() + TURN_SECONDS))
        self.seconds = sum(lap.ended - lap.began for lap in self._fork.laps)
        return self.seconds / sum(lap.steps for lap in self._fork.laps)

    def _ask(self, order: Go | Prove | Profile) -> None:
        self._held.run.send_to(self._fork, order)
        self._held.signal(self._fork.pid, signal.SIGCONT)
        self._await(_SILENT_SECONDS)

    def _await(self, patience: float) -> None:
        fork, until = self._fork, min(self._deadline, time.monotonic() + patience)
        in_time = self._held.run.wait(lambda: fork.is_waiting or fork.failure is not None, until)
        if fork.failure:
            raise Failed(fork.failure.cause, fork.failure.detail)
        if self._held.run.has_ended:
            raise Failed(Cause.START, "the watched run has ended")
        # One that is late would otherwise go on preparing during the others' turns.
        self._held.signal(fork.pid, signal.SIGSTOP)
        if not (in_time and fork.is_waiting):
            raise Failed(Cause.TIMEOUT, "the time for screening ran out")


class ScreenWork(Work[ForkRunner]):
    has_groups = True

    def __init__(self, job: Job, held: Callable[[Request], HeldRun | None]) -> None:
        """`held` gives the watched run, if there is one that has kept a sample of its calls."""
        self._job, self._held = job, held

    def takes_turns(self, request: Request) -> bool:
        return True

    def open(self, role: Role[ForkRunner]) -> ForkRunner:
        request, variables = role.requests[0], _variables_of(role.plan)
        if (held := self._held(request)) is None or not held.run.launch.is_open:
            raise Failed(Cause.START, "no sample of its calls could be kept")
        if variables and self._job.tolerance is not None:
            variables[TOLERANCE] = str(self._job.tolerance)
        return ForkRunner(held, role.plan, variables | int8_models.variables_for(self._job, role.plan), request)

    def round(self, trial: ForkRunner, reference: ForkRunner | None, pace: None) -> Round:
        if reference is None:
            return Round(is_last=True)
        return Round(math.log(trial.turns[-1] / reference.turns[-1]), trial.seconds + reference.seconds, is_fine=True)

    def measurement(self, trial: ForkRunner, reference: ForkRunner, request: Request) -> Measurement:
        beside = math.fsum(itertools.islice(reference.turns, len(trial.turns))) / len(trial.turns)
        sample = Sample(trial.cost, operators=trial.operators)
        if proof := trial.proof:
            sample = replace(sample, error=proof.work.accuracy_error, fast_path=proof.fast_path)
        return Measurement(sample, Sample(beside))


def examine_sample(held: HeldRun | None, threads: int) -> tuple[dict[str, float], Limit | None]:
    """From a replay, as far as one can be made: the heaviest operators with their shares, and the machine's limit."""
    if held is None:
        return {}, None
    plan, limit = LaunchPlan(), None
    request = Request(plan, plan, profile=True, time_limit=_PROFILING_SECONDS)
    with contextlib.closing(ForkRunner(held, plan, {}, request)) as runner, contextlib.suppress(Failed):
        runner.load()
        runner.prove(request)
        limit = runner.limit(threads)
    return {name: seconds / sum(runner.operators.values()) for name, seconds in runner.operators.items()}, limit


def _variables_of(plan: LaunchPlan) -> dict[str, str]:
    return {name: text for name, text in plan.env.items() if name in MODEL_VARIABLES}
