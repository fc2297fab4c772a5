"""A built-in workload or a factory, which steps for as long as it is told to."""

import math
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tuner._core.failures import Cause
from tuner._core.warnings import StudyWarning
from tuner._host.load import busy_seconds
from tuner._measure.interface import Request
from tuner._measure.pairing.runner import Runner
from tuner._measure.pairing.stopping_rule import TURN_SECONDS
from tuner._measure.scenario import LoopScenario
from tuner._measure.steps.patience import Patience
from tuner._measure.steps.pauses import without_pauses
from tuner._measure.steps.proving import proofs_of, warnings_from
from tuner._measure.steps.run import Run
from tuner._measure.steps.turns import Turns
from tuner._space.proof import Proof
from tuner._worker.protocol import CALL, Go, Profile, Prove

_MOST_WARM_TURNS = 5
# Warm-up is over when a turn's steps are no longer this much quicker than the last turn's.
_SETTLED = 1.2
# The laps that all instances together report for a turn; more would keep the controller busy.
_LAPS_A_TURN = 160
_FEWEST_LAPS = 8
# A thread that was on a CPU for this share of the time did not wait for anything.
_ALL_ALONG = 0.98


@dataclass(frozen=True)
class Pace:
    seconds: float
    # Into how many slices each turn is cut, so that all span the same moments. Zero leaves them whole.
    slices: int = 0
    # The shortest of the runners' steps.
    shortest: float = 0.0

    @property
    def is_short(self) -> bool:
        return self.seconds <= TURN_SECONDS


class StepRunner(Runner):
    def __init__(
        self, run: Run, scenario: LoopScenario, requests: Sequence[Request], patience: Patience, *, is_reference: bool
    ) -> None:
        self.run, self.plan, self.is_reference = run, run.plan, is_reference
        self._scenario, self._patience = scenario, patience
        self.turns, self.group, self.least_steps = Turns(), len(requests), requests[0].least_steps
        self.phases: dict[str, float] = {}
        self.step_seconds = self._ran = self._computed = 0.0
        self.was_sliced = self._owes_reply = False
        self.proof: Proof | None = None
        self.warnings: tuple[StudyWarning, ...] = ()
        self.peak_memory: int | None = None
        self._switches: list[dict[int, float]] = []

    @property
    def cost(self) -> float:
        return self._scenario.objective.cost(self.turns.times())

    @property
    def memory(self) -> int | None:
        return self.run.launch.memory

    @property
    def can_be_kept(self) -> bool:
        return bool(self.step_seconds) and self.run.launch.is_open and not self._owes_reply

    @property
    def never_waits(self) -> bool:
        """Whether the stepping thread has been on a CPU all along, rather than asleep or waiting for data."""
        return self._computed > _ALL_ALONG * self._ran

    @property
    def can_be_sliced(self) -> bool:
        groups = self.run.launch.processes.values()
        return all(process.progress.process_group in groups for process in self.run.processes.values())

    @property
    def batches(self) -> list[int]:
        return [tally.batch or 1 for tally in self.run.tallies(CALL)]

    @property
    def steps_a_turn(self) -> int:
        return math.ceil(TURN_SECONDS / self.step_seconds)

    def allow_memory(self, room: float) -> None:
        self.run.launch.memory_room = room

    def renew(self, requests: Sequence[Request]) -> None:
        self.run.deadline, self.turns = self._patience.deadline(requests), Turns()

    def load(self) -> None:
        self._await_all(math.inf, look=True)
        self.phases["import"] = time.monotonic() - self.run.launch.started_at

    def warm(self) -> None:
        """Steps until a step is no longer clearly quicker than the one before: JIT passes and caches come first."""
        began, backend = time.monotonic(), self.plan.backend
        self._order(Go(1))
        self._await_all(self._patience.to_prepare(self.plan), look=True)
        self.phases["build"] = self.run.laps()[0][0].prepared
        # An eager model has built its kernels in the first step. A graph is still being optimised.
        is_eager, previous = not (backend.captures or backend.compiles), math.inf
        for _ in range(_MOST_WARM_TURNS):
            self._whole_turn(Turns(), TURN_SECONDS)
            if previous < _SETTLED * self.step_seconds or (is_eager and self.step_seconds > TURN_SECONDS):
                break
            previous = self.step_seconds
        self.run.launch.look()
        self.phases["warm-up"] = time.monotonic() - began - self.phases["build"]
        self._patience.learn(time.monotonic() - self.run.launch.started_at, self.step_seconds)

    def turn(self, pace: Pace) -> Iterator[None]:
        self.was_sliced = False
        if pace.slices:
            self._order(self._go(self.steps_a_turn, TURN_SECONDS))
            for _ in range(2 * pace.slices):
                if self._slice(self.steps_a_turn * self.step_seconds / pace.slices):
                    break
                yield
            self.was_sliced = self._finish_turn(self.turns, 0)
        is_counted = self.was_sliced
        while not is_counted:
            before = {} if pace.is_short else busy_seconds()
            is_counted = self._whole_turn(self.turns, pace.seconds)
            for cpu, busy in busy_seconds().items() if before and is_counted else ():
                self.turns.busy[cpu] = self.turns.busy.get(cpu, 0) + busy - before.get(cpu, busy)

    def prove(self, request: Request) -> None:
        """The questions slow the steps after them. So they come last, and a reference that is kept gives no proof."""
        run = self.run
        run.launch.look()
        self.peak_memory = run.launch.memory
        if self.is_reference and not request.fresh:
            return
        trace_step = any(name.startswith("ONEDNN_") for name in self.plan.env)
        self._order(Prove(trace_step, survey_model=request.plan == request.reference))
        self._await_all(self._patience.for_a_step(self.plan))
        proofs = proofs_of(run)
        self.proof, self.warnings = proofs[0][1], warnings_from(run.launch, self.plan, proofs)
        sums = [proof.work.weights_checksum or 0.0 for _, proof in proofs]
        if not math.isclose(min(sums), max(sums), rel_tol=1e-9):
            raise run.launch.failed(Cause.MISMATCH, "the ranks' weights differ, so they did not share their gradients")
        self._scenario.passed(self.plan, request.purpose, self.proof)
        if request.profile:
            self._order(Profile())
            self._await_all(self._patience.for_a_step(self.plan))

    def close(self) -> None:
        self.run.close()

    def _go(self, steps: int, seconds: float) -> Go:
        return Go(steps, lap_seconds=seconds / max(_FEWEST_LAPS, _LAPS_A_TURN // len(self.run.processes)))

    def _whole_turn(self, turns: Turns, seconds: float) -> bool:
        """Whole steps for about `seconds`. False if the turn gave nothing to count."""
        if self.plan.data_parallel:
            # Ranks wait for each other, so they must all make the same number of steps.
            order = self._go(math.ceil(seconds / self.step_seconds) if self.step_seconds else 1, seconds)
        else:
            order = replace(self._go(1, seconds), until=time.monotonic() + seconds)
        self._order(order)
        return self._finish_turn(turns, seconds)

    def _slice(self, seconds: float) -> bool:
        """Lets the turn go on for `seconds`, and stops it even in mid-step. True if it needs no more slices."""
        launch = self.run.launch
        self._switches.append(launch.signal(signal.SIGCONT))
        until = time.monotonic() + seconds
        is_done = launch.wait(self.run.is_waiting, lambda: until, look=False)
        self._switches.append(launch.signal(signal.SIGSTOP))
        return is_done or until > self.run.deadline

    def _finish_turn(self, turns: Turns, seconds: float) -> bool:
        self._await_all(seconds + self._patience.for_a_step(self.plan))
        processes = sorted(self.run.processes.values(), key=lambda process: process.instance)
        laps = [process.laps for process in processes]
        if len(self._switches) > 1:
            groups = [process.progress.process_group for process in processes]
            switches = [[switch[group] for switch in self._switches] for group in groups]
            laps = list(map(without_pauses, laps, switches))
        if not turns.add(laps, lockstep=self.plan.data_parallel):
            return False
        self.step_seconds = sum(turns.latencies[-1]) / len(turns.latencies[-1])
        self._ran += sum(own[-1].ended - own[0].began for own in laps)
        self._computed += sum(process.progress.computed for process in processes)
        return True

    def _order(self, order: Go | Prove | Profile) -> None:
        for process in self.run.processes.values():
            process.laps = []
        self._switches, self._owes_reply = [], True
        self.run.send(order)

    def _await_all(self, patience: float, *, look: bool = False) -> None:
        run = self.run
        self._switches.append(run.launch.signal(signal.SIGCONT))
        if not run.wait(run.is_waiting, time.monotonic() + patience, look=look):
            raise run.launch.failed(Cause.SLOW, "it hung, or was so much slower than the baseline that it was cut off")
        if run.launch.exits:
            raise run.launch.failed(
                Cause.NO_STEPS, f"it ended {'in a' if run.steps(CALL) else 'before its first'} step"
            )
        if look:
            run.launch.look()
        self._owes_reply = False
        run.pause()
