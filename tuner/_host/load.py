"""How busy the CPUs are."""

import os
import re
from pathlib import Path

from tuner._host.sysfs import read


def busy_seconds() -> dict[int, float]:
    """User and system time of each CPU since boot."""
    rows = re.findall(r"^cpu(\d+) (\d+) (\d+) (\d+)", read(Path("/proc/stat")), re.MULTILINE)
    return {int(cpu): sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") for cpu, *ticks in rows}
