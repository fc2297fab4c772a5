"""How busy the CPUs are."""

import os
import re
import time
from pathlib import Path

from tuner._host.machine import Hardware
from tuner._runtime.base.linux import descendants
from tuner._runtime.base.sysfs import read

# Other programs may take this many CPUs, or this share of ours, without changing which settings win.
_HARMLESS_CPUS = 0.25
_HARMLESS_SHARE = 0.02


def busy_seconds() -> dict[int, float]:
    """User and system time of each CPU since boot."""
    rows = re.findall(r"^cpu(\d+) (\d+) (\d+) (\d+)", read(Path("/proc/stat")), re.MULTILINE)
    return {int(cpu): sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") for cpu, *ticks in rows}


def crowding_clock(hardware: Hardware) -> float:
    """It gains as other programs take CPU seconds from ours, and loses what they could have taken harmlessly."""
    ticks = 0
    for pid in descendants(os.getpid()):
        ticks += sum(map(int, read(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()[11:15]))
    own = sum(os.times()[:4]) + ticks / os.sysconf("SC_CLK_TCK")
    busy = busy_seconds()
    # Under a quota, most of the visible CPUs are meant for others.
    harmless = len(hardware.cpus) - hardware.budget + max(_HARMLESS_CPUS, _HARMLESS_SHARE * hardware.budget)
    return sum(busy.get(cpu, 0) for cpu in hardware.cpus) - own - harmless * time.monotonic()
