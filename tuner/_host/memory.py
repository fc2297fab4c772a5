"""How much memory is free for trials."""

import math
from pathlib import Path

from tuner._host.cgroups import Cgroups
from tuner._host.machine import Hardware
from tuner._runtime.base.sysfs import read_kilobytes


def free_memory(cgroups: Cgroups) -> float:
    """What can still be taken before the kernel kills something, on the host or in this process's cgroups."""
    amounts = (read_kilobytes(Path("/proc/meminfo"), "MemAvailable"), cgroups.free_memory())
    return min((amount for amount in amounts if amount is not None), default=math.inf)


def memory_for_trials(hardware: Hardware) -> float:
    """Somewhat below what is free, so that we stop a trial before the kernel has to."""
    return 0.95 * min(hardware.memory or math.inf, free_memory(Cgroups()))
