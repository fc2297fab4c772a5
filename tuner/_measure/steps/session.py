"""A launch that steps on command: a built-in workload, a factory or a hooked script."""

import json
import math
import os
import shutil
import signal
import socket
import tempfile
import time
from functools import partial
from typing import Any

from tuner._measure.host import Host
from tuner._measure.job import Job
from tuner._measure.process.launch import UNBOUND, Launch
from tuner._measure.steps.pauses import without_pauses
from tuner._measure.steps.turns import Turns
from tuner._space.checks import mismatches, observations
from tuner._space.layout import place
from tuner._space.placeholders import fill
from tuner._space.plan import LaunchPlan
from tuner._space.proof import Proof
from tuner._worker.bootstrap import SITE_FOLDER, module_command

Message = dict[str, Any]
_WARM_SECONDS, _MOST_WARM_TURNS, _SETTLED = 0.2, 5, 1.2
_POINTS_A_TURN = 160
_ALL_ALONG = 0.98
_NO_STEPS = (
    "it ended without an optimizer step or a forward call of a torch.nn.Module.\n"
    "--steps needs a Python that reads PYTHONPATH (no -I, -E or -S). For other programs use --metric or wall time"
)


class Session:
    def __init__(self, job: Job, host: Host, plan: LaunchPlan, deadline: float) -> None:
        self.plan, self.deadline = plan, deadline
        self.ready: list[Message] = []
        self.phases: dict[str, float] = {}
        self.step_seconds = 0.0
        # Set once a script has run out of steps, to how many it made.
        self.steps_made: int | None = None
        self.owes_reply = False
        self._job = job
        self._preparing_since = math.inf
        self._proofs: dict[int, Proof] = {}
        self._switches: list[dict[int, float]] = []
        self._ran = self._computed = 0.0
        # A socket's path may be 107 bytes at most.
        self._scratch = tempfile.mkdtemp(prefix="tune-", dir="/tmp" if len(tempfile.gettempdir()) > 70 else None)
        count = len(place(plan.layout, host.hardware))
        self._inboxes: list[list[Message]] = [[] for _ in range(count)]
        self._buffers = [b""] * count
        self._sockets = [socket.socket(socket.AF_UNIX) for _ in range(count)]
        extra = [self._listen(index) for index in range(count)]
        self.launch = Launch(job, host, plan, self._command(), extra)
        for index, listener in enumerate(self._sockets):
            self.launch.watch(listener.fileno(), partial(self._accept, index))

    def start(self, patience: float = math.inf) -> None:
        """Wait for every instance's first step. `patience` bounds the time from a built model to that step."""
        self.ready = self._gather(math.inf, patience, look=True)
        self.pause()
        first, began = self.ready[0], self.launch.started_at
        imported, built = (float(first.get(name) or first["at"]) for name in ("imported_at", "built_at"))
        self.phases = {"import": imported - began, "build": built - imported, "warm-up": first["at"] - built}
        if first["training"] and self._job.command and len(self.ready) > 1 and not self._job.data_parallel:
            raise self.launch.failed(
                "input",
                "it trains, and independent copies of a training script are no speed-up.\n"
                "Pass --data-parallel if it is, or keep to one instance",
            )

    def warm_up(self, most_steps: int, patience: float) -> None:
        """Step until a step is no longer clearly quicker than the one before: JIT passes and caches come first."""
        began = time.monotonic()
        turns = Turns()
        # An eager model has built its kernels in the first step. A graph is still being optimised, and a script may be.
        is_eager = not self._job.command and self.plan.env.get("TUNE_BACKEND", "ipex") == "ipex"
        previous = math.inf
        for _ in range(_MOST_WARM_TURNS):
            self.take_turn(turns, _WARM_SECONDS / 2, most_steps, patience)
            settled = previous < _SETTLED * self.step_seconds or (is_eager and self.step_seconds > _WARM_SECONDS)
            if settled or self.steps_made is not None:
                break
            previous = self.step_seconds
        self.launch.look()
        self.phases["warm-up"] += time.monotonic() - began

    def take_turn(self, turns: Turns, seconds: float, most_steps: int, patience: float) -> bool:
        """Run whole steps for about `seconds`, then stop the processes. False if the turn gave nothing to count."""
        if self.plan.data_parallel:
            # Ranks wait for each other, so they must all make the same number of steps.
            self.order_steps(self.steps_in(seconds, most_steps))
        else:
            self._order_run(1, most_steps, time.monotonic() + seconds)
        return self.finish_turn(turns, seconds + patience)

    def steps_in(self, seconds: float, most_steps: int) -> int:
        return min(most_steps, math.ceil(seconds / self.step_seconds) if self.step_seconds else 1)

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
                without_pauses(report, [switch[ready["group"]] for switch in self._switches])
                for report, ready in zip(reports, self.ready, strict=True)
            ]
        counted = turns.add(reports, lockstep=self.plan.data_parallel)
        if counted:
            self.step_seconds = sum(turns.latencies[-1]) / len(turns.latencies[-1])
            self._ran += sum(report["progress"][-1][0] - report["progress"][0][0] for report in reports)
            self._computed += sum(report.get("computed", 0) for report in reports)
        return counted

    @property
    def never_waits(self) -> bool:
        """Whether the stepping thread has been on a CPU all along, rather than asleep or waiting for data."""
        return self._computed > _ALL_ALONG * self._ran

    @property
    def can_be_sliced(self) -> bool:
        return all(ready["group"] in self.launch.processes.values() for ready in self.ready)

    def prove(self, patience: float) -> tuple[Proof, tuple[str, ...]]:
        """The first instance's proof and any warnings. A mismatch in any instance fails the launch."""
        if self.steps_made is None:
            self._ask(patience, do="prove", trace_step=any(name.startswith("ONEDNN_") for name in self.plan.env))
        warnings = [] if self.launch.memory_bound else [UNBOUND]
        for index, proof in self._proofs.items():
            instance = self.launch.instances[index]
            for mismatch in mismatches(self.plan, instance, proof, memory_bound=self.launch.memory_bound):
                raise self.launch.failed("mismatch", mismatch)
            warnings += observations(instance, proof)
        sums = [proof.weights_checksum or 0.0 for proof in self._proofs.values()]
        if not math.isclose(min(sums), max(sums), rel_tol=1e-9):
            raise self.launch.failed("mismatch", "the ranks' weights differ, so they did not share their gradients")
        return self._proofs[min(self._proofs)], tuple(dict.fromkeys(warnings))

    def profile(self, patience: float) -> dict[str, float]:
        return {} if self.steps_made is not None else dict(self._ask(patience, do="profile")[0].get("operators", {}))

    def pause(self) -> None:
        """Idle OpenMP threads spin and loader workers read ahead, so waiting for an order is not enough."""
        self.launch.signal(signal.SIGSTOP)

    def close(self) -> None:
        self.launch.close()
        for channel in self._sockets:
            channel.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _command(self) -> list[str]:
        job = self._job
        if job.command:
            return fill(job.command, self.plan.placeholders)
        spec = {name: getattr(job, name) for name in ("kind", "name", "file", "data", "target", "tolerance")}
        return [*module_command(job.python, "tuner._worker.trial"), json.dumps(spec)]

    def _listen(self, index: int) -> dict[str, str]:
        address = os.path.join(self._scratch, str(index))
        self._sockets[index].bind(address)
        self._sockets[index].listen(1)
        own = {"PYTHONPATH": SITE_FOLDER} if self._job.command else {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return {"TUNE_CHANNEL": address, **own}

    def _accept(self, index: int, descriptor: int) -> None:
        self.launch.unwatch(descriptor)
        with self._sockets[index] as listener:
            self._sockets[index] = listener.accept()[0]
        self.launch.watch(self._sockets[index].fileno(), partial(self._receive, index))

    def _receive(self, index: int, descriptor: int) -> None:
        try:
            data = self._sockets[index].recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            self.launch.unwatch(descriptor)
        *lines, self._buffers[index] = (self._buffers[index] + data).split(b"\n")
        for message in map(json.loads, lines):
            if message["event"] == "failed":
                raise self.launch.failed(message["cause"], message["detail"])
            if message["event"] == "preparing":
                self._preparing_since = time.monotonic()
            else:
                self._inboxes[index].append(message)

    def _order_run(self, least: int, most: int, until: float) -> None:
        self._order(do="run", least=least, most=most, until=until, detail=max(8, _POINTS_A_TURN // len(self._sockets)))

    def _ask(self, patience: float, **order: Any) -> list[Message]:
        self._order(**order)
        return self._replies(patience)

    def _order(self, **order: Any) -> None:
        self._switches, self.owes_reply = [], True
        line = json.dumps(order).encode() + b"\n"
        for channel in self._sockets:
            try:
                channel.sendall(line)
            except ConnectionError:
                continue  # Its exit tells why.

    def _replies(self, patience: float) -> list[Message]:
        self._switches.append(self.launch.signal(signal.SIGCONT))
        replies = self._gather(time.monotonic() + patience, math.inf, look=False)
        self.owes_reply = False
        if ended := [reply for reply in replies if reply["event"] == "ended"]:
            self.steps_made = min(reply["steps_made"] for reply in ended)
            # A script that dies of an exception also says goodbye: only its exit code tells.
            gone = [index for index, reply in enumerate(replies) if reply["event"] == "ended"]
            self.launch.wait(lambda: all(index in self.launch.exits for index in gone), lambda: self.deadline)
        self._proofs |= {index: Proof(**reply["proof"]) for index, reply in enumerate(replies) if "proof" in reply}
        self.pause()
        return replies

    def _has_replied(self) -> bool:
        return all(self._inboxes) or any(not self._inboxes[index] for index in self.launch.exits)

    def _gather(self, by: float, patience: float, *, look: bool) -> list[Message]:
        """One message from each instance."""
        launch, inboxes = self.launch, self._inboxes

        def deadline() -> float:
            return min(self.deadline, by, self._preparing_since + patience)

        if not launch.wait(self._has_replied, deadline, look=look):
            if deadline() < self.deadline:
                raise launch.failed("slow", "it hung, or was so much slower than the baseline that it was cut off")
            what = "was not done" if self.ready else "had made no step"
            raise launch.failed("timeout", f"it {what} after {time.monotonic() - launch.started_at:.0f} s")
        if not all(inboxes):
            raise launch.failed("no_steps", "it ended in the middle of a step" if self.ready else _NO_STEPS)
        if look:
            launch.look()
        return [inbox.pop(0) for inbox in inboxes]
