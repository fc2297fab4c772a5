"""How much memory a set of processes uses together, with each page that they share counted once.

A process's status is cheap to read, and has its size and its peak. Only a walk of its page tables shows what it shares,
and that takes milliseconds for each GB. So the walk is made seldom, and its finding is applied to the later sizes.
"""

import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from tuner._runtime.base.sysfs import read

_PROC = Path("/proc")
_SIZE = re.compile(r"^(\w+):\s+(\d+) kB", re.MULTILINE)
# PF_FORKNOEXEC, among the flags in a process's `stat`.
_FORKED = 0x40


class Status(NamedTuple):
    """Of one process, in bytes."""

    resident: int
    peak: int
    files: int
    shared_memory: int
    # gVisor gives only the resident size, and takes no page for a shared one.
    is_detailed: bool

    @property
    def anonymous(self) -> int:
        return self.resident - self.files - self.shared_memory


def status_of(pid: int, proc: Path = _PROC) -> Status | None:
    """None once it has begun to exit, and where the system does not say."""
    sizes = _sizes(proc / f"{pid}/status")
    if not (resident := sizes.get("VmRSS")):
        return None
    parts = sizes.get("RssFile", 0), sizes.get("RssShmem", 0)
    return Status(resident, sizes.get("VmHWM", resident), *parts, is_detailed="RssFile" in sizes)


class MemoryUse:
    def __init__(self, walking_share: float, proc: Path = _PROC) -> None:
        """Walks may take `walking_share` of a CPU."""
        self._walking_share, self._proc = walking_share, proc
        self._peak = self._most_files = 0
        # What the kernel cannot reclaim, as of the latest look. None where shared pages may count several times.
        self.held: int | None = None
        self.seconds_walked = 0.0
        self._statuses: dict[int, Status] = {}
        # For each process, how much of its anonymous memory is counted in others.
        self._overlap: dict[int, int] = {}
        self._shared_memory = 0
        self._knows_sharing = True
        self._walk_at = 0.0

    @property
    def peak(self) -> int | None:
        """None if nothing could be read."""
        return self._peak or None

    def look(self, pids: Iterable[int], *, may_take_long: bool = False) -> None:
        earlier, statuses = self._statuses, self._read(pids)
        self._statuses = statuses
        if not statuses:
            return
        if len(statuses) == 1:
            self._overlap, self._shared_memory, self._knows_sharing = dict.fromkeys(statuses, 0), 0, True
        else:
            self._overlap = {pid: self._overlap[pid] if pid in earlier else self._inherited(pid) for pid in statuses}
            if may_take_long or time.monotonic() >= self._walk_at:
                self._walk()
        own = sum(max(0, each.anonymous - self._overlap[pid]) for pid, each in statuses.items())
        mapped = [each.shared_memory for each in statuses.values()]
        held = own + min(max(self._shared_memory, *mapped), sum(mapped))
        self.held = held if self._knows_sharing and all(each.is_detailed for each in statuses.values()) else None
        # Mapped files, such as torch's libraries, are much the same ones in each process.
        files = max(each.files for each in statuses.values())
        bursts = sum(self._burst(pid, earlier.get(pid)) for pid in statuses)
        self._peak = max(self._peak, held + files + bursts, *(each.peak for each in statuses.values()))
        self._most_files = max(self._most_files, files)

    def note_ends(self, peaks: list[int]) -> None:
        """Takes the kernel's figure for the largest process of each instance, which no look may have seen."""
        self._peak = max(self._peak, *peaks, sum(peaks) - self._most_files * (len(peaks) - 1))

    def _burst(self, pid: int, earlier: Status | None) -> int:
        """A peak that has risen shows what was taken and freed since the last look, however short that was.

        What it held before is no part of that: a fork that frees its parent's data has not used it a second time.
        """
        now = self._statuses[pid]
        if earlier:
            held = earlier.resident if now.peak > earlier.peak else now.peak
        elif self._forked_from(pid) is None and status_of(pid, self._proc):
            held = 0
        else:
            held = max((each.peak for other, each in self._statuses.items() if other != pid), default=0)
        return max(0, now.peak - max(now.resident, held))

    def _read(self, pids: Iterable[int]) -> dict[int, Status]:
        statuses = {pid: status for pid in pids if (status := status_of(pid, self._proc))}
        return {pid: each for pid, each in statuses.items() if not self._is_vforked(pid, statuses)}

    def _is_vforked(self, pid: int, statuses: Mapping[int, Status]) -> bool:
        """Until it has started its program, such a child shows its parent's memory as its own."""
        parent = self._forked_from(pid)
        return parent is not None and statuses.get(parent) == statuses[pid]

    def _inherited(self, pid: int) -> int:
        """What a new process is taken to share, until a walk shows it."""
        if self._forked_from(pid) is None:
            return 0
        largest = max(each.anonymous for other, each in self._statuses.items() if other != pid)
        return min(self._statuses[pid].anonymous, largest)

    def _forked_from(self, pid: int) -> int | None:
        """Its parent, unless it has started a program of its own."""
        fields = read(self._proc / f"{pid}/stat").rpartition(")")[2].split()
        return int(fields[1]) if fields and int(fields[6]) & _FORKED else None

    def _walk(self) -> None:
        began, statuses = time.monotonic(), self._statuses
        found = {pid: self._walked(pid) for pid in statuses}
        seconds = time.monotonic() - began
        self.seconds_walked += seconds
        self._walk_at = began + seconds / self._walking_share
        # One that ended meanwhile has left its share to those that were read later, which would count it again.
        if not all(status_of(pid, self._proc) for pid in statuses):
            return
        self._knows_sharing = all("Pss" in sizes for sizes in found.values())
        self._shared_memory = sum(sizes.get("Pss_Shmem", 0) for sizes in found.values())
        for pid, sizes in found.items():
            anonymous = sizes.get("Anonymous", statuses[pid].anonymous)
            # Before Linux 5.3, its share of anonymous memory is not given apart from that of files.
            self._overlap[pid] = max(0, anonymous - sizes.get("Pss_Anon", sizes.get("Pss", anonymous)))

    def _walked(self, pid: int) -> dict[str, int]:
        return _sizes(self._proc / f"{pid}/smaps_rollup") or _sizes(self._proc / f"{pid}/smaps")


def _sizes(path: Path) -> dict[str, int]:
    """For each name, the sum of its `name: 123 kB` lines, in bytes."""
    sizes: dict[str, int] = {}
    for name, kilobytes in _SIZE.findall(read(path)):
        sizes[name] = sizes.get(name, 0) + int(kilobytes) * 1024
    return sizes
