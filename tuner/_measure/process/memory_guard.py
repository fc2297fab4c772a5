"""Stops the largest launch when memory is about to run out.

The kernel would kill a process of its own choice, and under memory.oom.group every one in the container.
"""

import threading
import time
from subprocess import Popen
from weakref import WeakSet

from tuner._host.cgroups import Cgroups
from tuner._host.memory import free_memory
from tuner._host.memory_use import status_of
from tuner._runtime.base.linux import descendants

# What a launch can still take between two checks, and while it is being stopped.
_RESERVE_BYTES = 128 << 20
# The next check comes before memory that is taken this fast could reach the reserve. So with plenty free, it is rare.
_FASTEST_BYTES_A_SECOND = 10 << 30
_LEAST_SECONDS, _MOST_SECONDS = 0.02, 2.0
# By then the memory of a launch that was stopped is coming back.
_STOPPING_SECONDS = 0.2


class MemoryGuard:
    """It has a thread while any launch is open, since the controller does not look at one that is being timed."""

    def __init__(self) -> None:
        self._supervisors: WeakSet[Popen[bytes]] = WeakSet()
        self.stopped: WeakSet[Popen[bytes]] = WeakSet()
        self._lock = threading.Lock()
        self._is_running = False

    def add(self, supervisor: Popen[bytes]) -> None:
        with self._lock:
            self._supervisors.add(supervisor)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="memory guard", daemon=True).start()

    def remove(self, supervisor: Popen[bytes]) -> None:
        with self._lock:
            self._supervisors.discard(supervisor)

    def _run(self) -> None:
        cgroups = Cgroups()
        while self._goes_on():
            if (spare := free_memory(cgroups) - _RESERVE_BYTES) < 0 and self._stop_the_largest():
                time.sleep(_STOPPING_SECONDS)
            else:
                time.sleep(min(max(spare / _FASTEST_BYTES_A_SECOND, _LEAST_SECONDS), _MOST_SECONDS))

    def _goes_on(self) -> bool:
        with self._lock:
            self._is_running = bool(self._supervisors)
            return self._is_running

    def _stop_the_largest(self) -> bool:
        with self._lock:
            if (largest := max(self._supervisors, key=_size, default=None)) is None:
                return False
            self._supervisors.remove(largest)
            self.stopped.add(largest)
            largest.terminate()
            return True


def _size(supervisor: Popen[bytes]) -> int:
    return sum(status.resident for pid in descendants(supervisor.pid) if (status := status_of(pid)))
