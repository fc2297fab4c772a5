"""The limits that cgroup v1 and v2 put on this process. A quota does not show in the affinity mask."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tuner._host.sysfs import parse_list, read, read_int

_UNLIMITED = 1 << 60


class Cgroups:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._mounts = list(self._read_mounts())
        # Controller to path. v2's single hierarchy is the controller "".
        self._paths: dict[str, str] = {}
        for line in read(root / "proc/self/cgroup").splitlines():
            if line.count(":") >= 2:
                _, controllers, path = line.split(":", 2)
                self._paths.update(dict.fromkeys(controllers.split(","), path))
        if not self._paths and (path := read(root / "proc/self/cpuset")):
            self._paths = {"": path, "cpuset": path}

    def cpu_quota(self) -> float | None:
        quotas = []
        for folder in self._folders("cpu"):
            fields = read(folder / "cpu.max").split()
            quota, period = fields or (read(folder / "cpu.cfs_quota_us"), read(folder / "cpu.cfs_period_us"))
            if quota.isdigit() and period.isdigit():
                quotas.append(int(quota) / int(period))
        return min(quotas, default=None)

    def memory_limit(self) -> int | None:
        names = ("memory.max", "memory.limit_in_bytes")
        limits = (read_int(folder / name) for folder in self._folders("memory") for name in names)
        return min((limit for limit in limits if limit and limit < _UNLIMITED), default=None)

    def cpuset(self, kind: str) -> set[int] | None:
        """The allowed "cpus" or "mems"."""
        for folder in self._folders("cpuset"):
            for name in (f"cpuset.{kind}.effective", f"cpuset.effective_{kind}", f"cpuset.{kind}"):
                if text := read(folder / name):
                    return parse_list(text)
        return None

    def throttled_periods(self) -> int:
        counts = (re.search(r"nr_throttled (\d+)", read(folder / "cpu.stat")) for folder in self._folders("cpu"))
        return sum(int(count[1]) for count in counts if count)

    def _folders(self, controller: str) -> Iterator[Path]:
        """This process's cgroup and its ancestors, innermost first. A hybrid host has both versions."""
        for version, options, mounted, mount_point in self._mounts:
            if version == "cgroup" and controller not in options.split(","):
                continue
            path = PurePosixPath(self._paths.get(controller if version == "cgroup" else "", "/"))
            inside = path.relative_to(mounted) if path.is_relative_to(mounted) else PurePosixPath()
            for part in (inside, *inside.parents):
                yield self._root / mount_point.lstrip("/").replace("\\040", " ") / part

    def _read_mounts(self) -> Iterator[tuple[str, str, str, str]]:
        if mountinfo := read(self._root / "proc/self/mountinfo"):
            for found in re.finditer(r"^\S+ \S+ \S+ (\S+) (\S+) .*- (cgroup2?) \S+ (\S+)", mountinfo, re.MULTILINE):
                yield found[3], found[4], found[1], found[2]
        else:
            for found in re.finditer(r"^\S+ (\S+) (cgroup2?) (\S+)", read(self._root / "proc/mounts"), re.MULTILINE):
                yield found[2], found[3], "/", found[1]
