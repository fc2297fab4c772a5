"""Builds `Hardware` from sysfs. `lscpu` is avoided because its output depends on the locale."""

import os
from pathlib import Path

from tuner._core.errors import InputError
from tuner._host.cgroups import Cgroups
from tuner._host.machine import Hardware
from tuner._runtime.base.cores import CPU_FOLDER, NODE_FOLDER, read_cores
from tuner._runtime.base.linux import bound_nodes
from tuner._runtime.base.sysfs import numbered, parse_list, read, read_field, read_kilobytes


def detect(sysroot: Path | None = None) -> Hardware:
    root = sysroot or Path("/")
    cgroups = Cgroups(root)
    folders = numbered(root / CPU_FOLDER, "cpu")
    if sysroot is None:
        usable = os.sched_getaffinity(0)
    else:
        usable = _recorded_cpus(root, folders, cgroups)
        if not usable:
            raise InputError(
                f"{sysroot} holds no usable CPU under {CPU_FOLDER}.\n--sysroot takes a copy of /sys and /proc."
            )
    nodes, cores = numbered(root / NODE_FOLDER, "node"), read_cores(root, usable)
    allowed_nodes = cgroups.cpuset("mems") or set(nodes)
    cpuinfo = root / "proc/cpuinfo"
    memory_limits = (read_kilobytes(root / "proc/meminfo", "MemTotal"), cgroups.memory_limit())
    return Hardware(
        model=_model(cpuinfo),
        cores=cores,
        flags=tuple(sorted((read_field(cpuinfo, "flags") or read_field(cpuinfo, "Features")).split())),
        nodes=tuple(sorted((allowed_nodes & set(nodes)) | {core.node for core in cores if core.node is not None})),
        nodes_with_memory=tuple(node for node in _nodes_with_memory(root, nodes) if node in allowed_nodes),
        cpu_quota=cgroups.cpu_quota(),
        memory=min((limit for limit in memory_limits if limit), default=None),
        can_bind_memory=sysroot is not None or bound_nodes() is not None,
        huge_pages=read(root / "sys/kernel/mm/transparent_hugepage/enabled").partition("[")[2].partition("]")[0],
    )


def _recorded_cpus(root: Path, folders: dict[int, Path], cgroups: Cgroups) -> set[int]:
    cpus = {cpu for cpu, folder in folders.items() if read(folder / "online") != "0"}
    online = parse_list(read(root / CPU_FOLDER / "online"))
    mask = parse_list(read_field(root / "proc/self/status", "Cpus_allowed_list"))
    return cpus.intersection(*(limit for limit in (online, mask, cgroups.cpuset("cpus")) if limit))


def _nodes_with_memory(root: Path, nodes: dict[int, Path]) -> list[int]:
    listed = parse_list(read(root / NODE_FOLDER / "has_memory")) or set(nodes)
    return [
        node for node, path in nodes.items() if node in listed and read_kilobytes(path / "meminfo", "MemTotal") != 0
    ]


def _model(cpuinfo: Path) -> str:
    if name := read_field(cpuinfo, "model name"):
        return " ".join(name.split())
    if part := read_field(cpuinfo, "CPU part"):
        return f"Arm implementer {read_field(cpuinfo, 'CPU implementer')} part {part}"
    return "unknown CPU"
