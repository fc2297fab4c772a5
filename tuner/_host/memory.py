"""How much memory processes hold, and how much there is."""

from collections.abc import Iterable
from pathlib import Path

from tuner._host.machine import Hardware
from tuner._host.sysfs import read_kilobytes


def peak_memory(pids: Iterable[int]) -> int:
    """The sum of the processes' peaks, with mapped files such as torch's libraries counted once."""
    private, mapped = 0, 0
    for pid in pids:
        try:
            status = Path(f"/proc/{pid}/status").read_bytes()
        except OSError:
            continue
        peak, files = (
            int(status.partition(name)[2][:24].partition(b"kB")[0] or 0) for name in (b"VmHWM:", b"RssFile:")
        )
        private, mapped = private + peak - files, max(mapped, files)
    return (private + mapped) * 1024


def memory_for_trials(hardware: Hardware) -> float:
    """Somewhat below what is there, so that we stop a trial before the kernel has to."""
    limits = (hardware.memory, read_kilobytes(Path("/proc/meminfo"), "MemAvailable"))
    return 0.95 * min((limit for limit in limits if limit), default=float("inf"))
