"""A run of the baseline that has stopped at a step or at its exit, and still holds a sample of its calls."""

import contextlib
import os
import signal
import time
from signal import Signals

from tuner._host.memory_use import status_of
from tuner._measure.steps.run import ForkState, Process, Run
from tuner._worker.protocol import Fork, Go

# A program that is let go at its exit has this long to end.
_EXIT_SECONDS = 30.0


class HeldRun:
    def __init__(self, run: Run, source: Process) -> None:
        self.run, self._source = run, source
        run.deadline = float("inf")
        run.launch.look()
        run.pause()
        status = status_of(source.held.pid) if source.held else None
        self.memory = status.peak if status else None

    @classmethod
    def of(cls, run: Run) -> "HeldRun | None":
        """None unless one of its processes waits with a sample."""
        held = [process for process in run.working() if process.held and process.held.has_sample]
        return cls(run, held[0]) if held and run.launch.is_open and not run.has_ended else None

    def fork(self, variables: dict[str, str]) -> ForkState:
        cpus = list(self.run.launch.instances[self._source.instance].cpus)
        self.run.forks.append(ForkState())
        self.run.send_to(self._source, Fork(len(self.run.forks) - 1, variables, cpus))
        self._signal_source(signal.SIGCONT)
        return self.run.forks[-1]

    def pause(self) -> None:
        """Its threads may spin."""
        self._signal_source(signal.SIGSTOP)

    def signal(self, pid: int | None, number: Signals) -> None:
        """Only a process that is seen to belong to the launch is signalled."""
        launch = self.run.launch
        if pid and launch.is_open and pid not in launch.processes:
            launch.find_processes()
        if pid and pid in launch.processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _signal_source(self, number: Signals) -> None:
        self.signal(self._source.held.pid if self._source.held else None, number)


def let_go(run: Run) -> float:
    """Lets a run that was held at its exit end, and returns how long that took. It raises if its exit code is bad."""
    began = time.monotonic()
    if run.launch.is_open and not run.has_ended:
        run.launch.find_processes()
        run.order(Go(0))
        run.wait(lambda: False, began + _EXIT_SECONDS)
    return time.monotonic() - began
