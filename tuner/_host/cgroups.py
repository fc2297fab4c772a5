"""The limits that cgroup v1 and v2 put on this process. A quota does not show in the affinity mask."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tuner._runtime.base.sysfs import parse_list, read, read_int

_UNLIMITED = 1 << 60
# Lines of memory.stat that the kernel reclaims before it kills anything. Those of v1 include the cgroups below.
_RECLAIMABLE_V1 = ("total_active_file", "total_inactive_file")
_RECLAIMABLE_V2 = ("active_file", "inactive_file", "slab_reclaimable")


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
        return min((limit for _, limit in self._memory_limits()), default=None)

    def free_memory(self) -> int | None:
        """The least that any limit leaves, beside all that is in its cgroup now."""
        return min((max(0, limit - _memory_in_use(folder)) for folder, limit in self._memory_limits()), default=None)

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

    def _memory_limits(self) -> Iterator[tuple[Path, int]]:
        for folder in self._folders("memory"):
            limit = read_int(folder / "memory.max") or read_int(folder / "memory.limit_in_bytes")
            if limit and limit < _UNLIMITED:
                yield folder, limit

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


def _memory_in_use(folder: Path) -> int:
    """Without what can be reclaimed."""
    used, reclaimable = read_int(folder / "memory.current"), list(_RECLAIMABLE_V2)
    if used is None:
        # v1 does not say how much of the kernel's own memory is cache, but nearly all of it is.
        whole, kernels = (read_int(folder / f"memory.{name}usage_in_bytes") or 0 for name in ("", "kmem."))
        used, reclaimable = whole - kernels, list(_RECLAIMABLE_V1)
    sizes = dict(re.findall(r"(\w+) (\d+)", read(folder / "memory.stat")))
    return max(0, used - sum(int(sizes.get(name, 0)) for name in reclaimable))
