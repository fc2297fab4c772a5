"""Places instances on CPUs and NUMA nodes."""

import contextlib
from dataclasses import dataclass, replace
from itertools import accumulate

from tuner._core.errors import InputError
from tuner._host.machine import Hardware
from tuner._runtime.base.cores import Core, grouped, in_order, shares_of


class Unfit(InputError):
    """These settings cannot run together here."""


@dataclass(frozen=True)
class Layout:
    """Free of CPU ids, which are worked out on the host at each launch."""

    # None is one instance across all sockets.
    instances_per_socket: int | None = None
    # None is as many as fit.
    threads: int | None = None
    pinned: bool = False
    smt: bool = False
    performance_only: bool = False
    bind_memory: bool = False
    # Over all sockets. Beside `instances_per_socket` it is the count that was measured, which other hosts keep to.
    instances: int | None = None


@dataclass(frozen=True)
class Place:
    cpus: tuple[int, ...]
    numa_node: int | None


def place(layout: Layout, hardware: Hardware) -> tuple[Place, ...]:
    if not layout.pinned:
        return (Place(hardware.cpus, None),)
    if not layout.instances:
        return _fit(layout, hardware)
    by_socket: tuple[Place, ...] = ()
    with contextlib.suppress(Unfit):
        by_socket = _fit(layout, hardware) if layout.instances_per_socket else ()
    if len(by_socket) >= layout.instances:
        return by_socket
    # The kubelet fills one socket before it starts on the next, so a Pod's CPUs seldom lie evenly.
    anywhere = replace(layout, instances_per_socket=None)
    with contextlib.suppress(Unfit):
        return _fit(anywhere, hardware)
    with contextlib.suppress(*[Unfit] * bool(by_socket)):
        return _fit(anywhere, hardware, straddle=True)
    return by_socket


def _fit(layout: Layout, hardware: Hardware, *, straddle: bool = False) -> tuple[Place, ...]:
    cores = _usable_cores(layout, hardware)
    groups = [cores] if layout.instances_per_socket is None else grouped(cores, lambda core: core.socket)
    wanted = layout.instances_per_socket or layout.instances or 1
    sizes = range(1, min(map(len, groups)) // wanted + 1)
    # Given a thread count, use the fewest cores that hold it; otherwise as many as fit.
    for size in sizes if layout.threads else reversed(sizes):
        shares = [share for group in groups for share in shares_of(group, wanted, size, straddle=straddle)]
        if len(shares) == wanted * len(groups):
            room = min(sum(len(core.cpus) for core in share) for share in shares)
            if room >= (layout.threads or 1):
                return tuple(_place_on(share, layout.threads or room, layout, hardware) for share in shares)
    room = min(sum(len(core.cpus) for core in group) for group in groups)
    raise Unfit(
        f"{wanted} instance(s) of {layout.threads or 1} thread(s) do not fit on {room} usable "
        f"{'CPUs' if layout.smt else 'physical cores'}{' a socket' if layout.instances_per_socket else ''}"
        + (f" under a quota of {hardware.cpu_quota:g}" if hardware.is_shared else "")
        + (" without straddling NUMA nodes." if wanted * (layout.threads or 1) <= room else ".")
    )


def _usable_cores(layout: Layout, hardware: Hardware) -> list[Core]:
    """Fastest kind first, each with only the CPUs to use, and no more of those than a quota pays for."""
    cores = in_order(hardware.cores)
    if layout.performance_only and hardware.is_hybrid:
        cores = [core for core in cores if not core.efficiency]
    width = None if layout.smt else 1
    used_before = accumulate((len(core.cpus[:width]) for core in cores), initial=0)
    return [
        Core(core.cpus[:width][: hardware.budget - used], core.socket, core.node)
        for core, used in zip(cores, used_before, strict=False)
        if used < hardware.budget
    ]


def _place_on(cores: list[Core], threads: int, layout: Layout, hardware: Hardware) -> Place:
    cpus = [cpu for core in cores for cpu in core.cpus][:threads]
    node = cores[0].node
    is_local = all(core.node == node for core in cores) and node in hardware.nodes_with_memory
    return Place(tuple(sorted(cpus)), node if layout.bind_memory and is_local else None)
