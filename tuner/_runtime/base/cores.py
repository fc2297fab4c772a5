"""Reads which cores a set of CPUs lies on, and deals them out to instances or streams."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Callable

from tuner._runtime.base.sysfs import numbered, parse_list, read, read_ids, read_int

CPU_FOLDER = "sys/devices/system/cpu"
NODE_FOLDER = "sys/devices/system/node"
# Favoured cores of one kind turbo a few percent higher; another kind of core differs by more.
_SAME_KIND = 0.85


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]
    socket: int
    node: int | None
    efficiency: bool = False


def read_cores(root: Path, usable: Collection[int]) -> tuple[Core, ...]:
    nodes = numbered(root / NODE_FOLDER, "node")
    node_of = {cpu: node for node, path in nodes.items() for cpu in read_ids(path / "cpulist", path / "cpumap")}
    efficiency = _efficiency_cpus(root, numbered(root / CPU_FOLDER, "cpu"))
    cores = []
    remaining = set(usable)
    while remaining:
        first = min(remaining)
        topology = root / CPU_FOLDER / f"cpu{first}/topology"
        cpus = read_ids(topology / "thread_siblings_list", topology / "thread_siblings") & remaining | {first}
        remaining -= cpus
        socket = read_int(topology / "physical_package_id") or 0
        cores.append(Core(tuple(sorted(cpus)), socket, node_of.get(first), first in efficiency))
    return tuple(cores)


def _efficiency_cpus(root: Path, folders: dict[int, Path]) -> set[int]:
    if listed := {
        cpu for kind in ("atom", "lowpower") for cpu in parse_list(read(root / f"sys/devices/cpu_{kind}/cpus"))
    }:
        return listed
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = {cpu: speed for cpu, folder in folders.items() if (speed := read_int(folder / name))}
        threshold = _SAME_KIND * max(speeds.values(), default=0)
        if slow := {cpu for cpu, speed in speeds.items() if speed < threshold}:
            return slow
    return set()


def in_order(cores: Iterable[Core]) -> list[Core]:
    """The fastest kind first, and neighbours together."""
    return sorted(cores, key=lambda core: (core.efficiency, core.socket, core.node or 0, core.cpus))


def grouped(cores: Iterable[Core], key: Callable[[Core], object]) -> list[list[Core]]:
    groups: dict[object, list[Core]] = {}
    for core in cores:
        groups.setdefault(key(core), []).append(core)
    return list(groups.values())


def shares_of(cores: list[Core], wanted: int, size: int, *, straddle: bool = False) -> list[list[Core]]:
    """Up to `wanted` sets of `size` cores, dealt over the nodes in turn. One that fits a node stays in one."""
    nodes = grouped(cores, lambda core: core.node)
    pools = nodes if size <= max(map(len, nodes)) and not straddle else [cores]
    cuts = [[pool[start : start + size] for start in range(0, len(pool) - size + 1, size)] for pool in pools]
    return [share for turn in zip_longest(*cuts) for share in turn if share][:wanted]


def largest_shares(cores: Iterable[Core], wanted: int) -> list[list[Core]]:
    """That many equal sets, or one for each core if there are fewer cores."""
    ordered = in_order(cores)
    wanted = min(wanted, len(ordered))
    tried = (shares_of(ordered, wanted, size) for size in range(len(ordered) // wanted, 0, -1))
    return next(shares for shares in tried if len(shares) == wanted)
