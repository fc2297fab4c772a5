"""A launch that steps on command: a built-in workload or a factory."""

import math
import signal
import time
from typing import Any

from tuner._core.failures import Cause
from tuner._core.messages import Message
from tuner._core.warnings import StudyWarning
from tuner._host.host import Host
from tuner._measure.process.launch import Launch
from tuner._measure.scenario import LoopScenario
from tuner._measure.steps.channels import Channels
from tuner._measure.steps.pauses import without_pauses
from tuner._measure.steps.proving import warnings_from
from tuner._measure.steps.turns import Turns
from tuner._space.layout import place
from tuner._space.plan import LaunchPlan
from tuner._space.proof import Proof
from tuner._worker.protocol import GaveUp, Prepare, Profile, Profiled, Prove, Ready, Run

# A step this long has built its kernels once it has run. Shorter ones warm up for half as long at a time.
_WARM_SECONDS = 0.2
_MOST_WARM_TURNS = 5
# Warm-up is over when a turn's steps are no longer this much quicker than the last turn's.
_SETTLED = 1.2
# Points of progress that all instances report for a turn; more would keep the controller busy.
_POINTS_A_TURN = 160
_LEAST_POINTS = 8
# A thread that was on a CPU for this share of the time did not wait for anything.
_ALL_ALONG = 0.98
_UNBOUNDED = 1 << 40


class Session:
    def __init__(self, scenario: LoopScenario, host: Host, plan: LaunchPlan, deadline: float) -> None:
        self.plan, self.deadline = plan, deadline
        self.ready: list[Ready] = []
        self.phases: dict[str, float] = {}
        self.step_seconds = 0.0
        self._owes_reply = False
        self._scenario = scenario
        self._switches: list[dict[int, float]] = []
        self._ran = self._computed = 0.0
        self._inboxes: list[list[Any]] = [[] for _ in place(plan.layout, host.hardware)]
        self._channels = Channels(len(self._inboxes), self._on_message)
        extra = [variables | scenario.variables for variables in self._channels.variables]
        self.launch = Launch(scenario, host, plan, scenario.argv(plan), extra, channels=[self._channels.folder])
        self._channels.listen(self.launch)

    def wait_until_built(self) -> None:
        """Several launches can get this far at once. What follows uses all the CPUs, and its time is reported."""
        self._gather(math.inf, look=True)
        self.pause()

    def start(self, patience: float, *, may_observe_early: bool) -> None:
        """Prepare the model, and wait for every instance's first step."""
        began = time.monotonic()
        self._order(Prepare(observe_fast_path=may_observe_early and self._is_eager))
        self.ready = self._replies(patience, look=True)
        first = self.ready[0]
        imported, prepared = first.imported_at or first.at, first.prepared_at or first.at
        self.phases = {
            "import": imported - self.launch.started_at,
            "build": prepared - began,
            "warm-up": first.at - prepared,
        }

    def warm_up(self, patience: float) -> None:
        """Step until a step is no longer clearly quicker than the one before: JIT passes and caches come first."""
        began = time.monotonic()
        turns = Turns()
        previous = math.inf
        for _ in range(_MOST_WARM_TURNS):
            self.take_turn(turns, _WARM_SECONDS / 2, patience)
            settled = previous < _SETTLED * self.step_seconds or (self._is_eager and self.step_seconds > _WARM_SECONDS)
            if settled:
                break
            previous = self.step_seconds
        self.launch.look()
        self.phases["warm-up"] += time.monotonic() - began

    def take_turn(self, turns: Turns, seconds: float, patience: float) -> bool:
        """Run whole steps for about `seconds`, then stop the processes. False if the turn gave nothing to count."""
        if self.plan.data_parallel:
            # Ranks wait for each other, so they must all make the same number of steps.
            self.order_steps(self.steps_in(seconds))
        else:
            self._order_run(1, _UNBOUNDED, time.monotonic() + seconds)
        return self.finish_turn(turns, seconds + patience)

    def steps_in(self, seconds: float) -> int:
        return math.ceil(seconds / self.step_seconds) if self.step_seconds else 1

    def order_steps(self, steps: int) -> None:
        """Begin a turn, which goes on with `run_slice` or `finish_turn`."""
        self._order_run(steps, steps, 0)

    def run_slice(self, seconds: float) -> bool:
        """Let the turn go on for `seconds`, and stop it even in mid-step. True if only `finish_turn` is left."""
        self._switches.append(self.launch.signal(signal.SIGCONT))
        until = time.monotonic() + seconds
        done = self.launch.wait(self._has_replied, lambda: until, look=False)
        self._switches.append(self.launch.signal(signal.SIGSTOP))
        return done or until > self.deadline

    def finish_turn(self, turns: Turns, patience: float) -> bool:
        reports = self._replies(patience)
        if len(self._switches) > 1:
            reports = [
                without_pauses(report, [switch[ready.process_group] for switch in self._switches])
                for report, ready in zip(reports, self.ready, strict=True)
            ]
        counted = turns.add(reports, lockstep=self.plan.data_parallel)
        if counted:
            self.step_seconds = sum(turns.latencies[-1]) / len(turns.latencies[-1])
            self._ran += sum(report.progress[-1][0] - report.progress[0][0] for report in reports)
            self._computed += sum(report.computed for report in reports)
        return counted

    @property
    def never_waits(self) -> bool:
        """Whether the stepping thread has been on a CPU all along, rather than asleep or waiting for data."""
        return self._computed > _ALL_ALONG * self._ran

    @property
    def is_idle(self) -> bool:
        """Whether it is warm and waits for an order, so that another measurement can use it."""
        return bool(self.step_seconds) and self.launch.is_open and not self._owes_reply

    @property
    def can_be_sliced(self) -> bool:
        return all(ready.process_group in self.launch.processes.values() for ready in self.ready)

    def prove(self, patience: float, *, survey: bool) -> tuple[Proof, tuple[StudyWarning, ...]]:
        """The first instance's proof and any warnings. A mismatch in any instance fails the launch."""
        trace_step = any(name.startswith("ONEDNN_") for name in self.plan.env)
        replies = self._ask(Prove(trace_step, self.plan.changes_model, survey), patience)
        proofs = [Proof(**vars(reply)) for reply in replies]
        warnings = warnings_from(self.launch, self.plan, list(enumerate(proofs)))
        sums = [proof.work.weights_checksum or 0.0 for proof in proofs]
        if not math.isclose(min(sums), max(sums), rel_tol=1e-9):
            raise self.launch.failed(Cause.MISMATCH, "the ranks' weights differ, so they did not share their gradients")
        self._scenario.passed(self.plan, proofs[0])
        return proofs[0], warnings

    def profile(self, patience: float) -> dict[str, float]:
        reply: Profiled = self._ask(Profile(), patience)[0]
        return reply.operators

    def pause(self) -> None:
        """Idle OpenMP threads spin and loader workers read ahead, so waiting for an order is not enough."""
        self.launch.signal(signal.SIGSTOP)

    def close(self) -> None:
        self.launch.close()
        self._channels.close()

    @property
    def _is_eager(self) -> bool:
        """An eager model has built its kernels in the first step. A graph is still being optimised."""
        return not (self.plan.backend.captures or self.plan.backend.compiles)

    def _on_message(self, instance: int, connection: int, message: Message) -> None:
        if isinstance(message, GaveUp):
            raise self.launch.failed(Cause(message.cause), message.detail)
        self._inboxes[instance].append(message)

    def _order_run(self, least: int, most: int, until: float) -> None:
        self._order(Run(least, most, until, max(_LEAST_POINTS, _POINTS_A_TURN // len(self.ready))))

    def _ask(self, order: Message, patience: float) -> list[Any]:
        self._order(order)
        return self._replies(patience)

    def _order(self, order: Message) -> None:
        self._switches, self._owes_reply = [], True
        self._channels.send(order)

    def _replies(self, patience: float, *, look: bool = False) -> list[Any]:
        self._switches.append(self.launch.signal(signal.SIGCONT))
        replies = self._gather(time.monotonic() + patience, look=look)
        self._owes_reply = False
        self.pause()
        return replies

    def _has_replied(self) -> bool:
        return all(self._inboxes) or any(not self._inboxes[index] for index in self.launch.exits)

    def _gather(self, by: float, *, look: bool) -> list[Any]:
        """One message from each instance."""
        launch, inboxes = self.launch, self._inboxes

        def deadline() -> float:
            return min(self.deadline, by)

        if not launch.wait(self._has_replied, deadline, look=look):
            if deadline() < self.deadline:
                raise launch.failed(Cause.SLOW, "it hung, or was so much slower than the baseline that it was cut off")
            what = "was not done" if self.ready else "had made no step"
            raise launch.failed(Cause.TIMEOUT, f"it {what} after {time.monotonic() - launch.started_at:.0f} s")
        if not all(inboxes):
            raise launch.failed(
                Cause.NO_STEPS, f"it ended {'in the middle of a' if self.ready else 'before its first'} step"
            )
        if look:
            launch.look()
        return [inbox.pop(0) for inbox in inboxes]
