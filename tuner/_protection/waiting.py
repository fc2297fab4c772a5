"""Notices a launch that would wait for ever, for something that it is kept from."""

import contextlib
import glob
import os
import stat
import time
from collections.abc import Collection
from pathlib import Path

from tuner._runtime.base.sysfs import read

# A launch is idle once it has used less than this share of a CPU for this long.
_IDLE_SHARE, _IDLE_SECONDS = 0.02, 10.0
_OPENING_A_PIPE = ("wait_for_partner", "fifo_open")


class Idleness:
    def __init__(self) -> None:
        self._since: tuple[float, float] | None = None

    def reset(self) -> None:
        self._since = None

    def is_idle(self, processes: Collection[int]) -> bool:
        now, used = time.monotonic(), sum(map(_cpu_seconds, processes))
        if self._since is None or abs(used - self._since[1]) > _IDLE_SHARE * max(_IDLE_SECONDS, now - self._since[0]):
            self._since = now, used
        return now - self._since[0] > _IDLE_SECONDS


def awaited_pipe(processes: Collection[int]) -> str | None:
    """A named pipe among the real files, whose other end one of the threads waits for."""
    for thread in (Path(path) for pid in processes for path in glob.glob(f"/proc/{pid}/task/*")):
        if read(thread / "wchan") in _OPENING_A_PIPE:
            with contextlib.suppress(OSError, ValueError), open(thread / "mem", "rb", buffering=0) as memory:
                # The path is the second argument of `openat`, and the first of `open`.
                number, first, second = (int(word, 0) for word in read(thread / "syscall").split()[:3])
                name = os.pread(memory.fileno(), 4096, first if number == 2 else second).partition(b"\0")[0]
                folder = os.path.relpath(os.readlink(thread / "cwd"), os.readlink(thread / "root"))
                path = os.path.normpath(os.path.join("/", folder, os.fsdecode(name)))
                if is_named_pipe(path):
                    return path
    return None


def is_named_pipe(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False


def _cpu_seconds(pid: int) -> float:
    """With those of the children that it has waited for."""
    ticks = read(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
