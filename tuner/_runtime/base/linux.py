"""Process controls that the standard library lacks."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterable, Sequence

# (set_mempolicy, get_mempolicy). glibc wraps neither, and libnuma may be absent.
_MEMPOLICY_SYSCALLS = {"x86_64": (238, 239), "aarch64": (237, 236), "ppc64le": (261, 260), "riscv64": (237, 236)}
_MPOL_DEFAULT, _MPOL_BIND = 0, 2
_MAX_NODES = 1024
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_NodeMask = ctypes.c_ulong * (_MAX_NODES // 64)


def _mempolicy(which: int, first: object, mask: object) -> bool:
    numbers = _MEMPOLICY_SYSCALLS.get(os.uname().machine)
    if numbers is None:
        return False
    zero = ctypes.c_ulong(0)
    call = ctypes.CDLL(None).syscall
    return bool(call(ctypes.c_long(numbers[which]), first, mask, ctypes.c_ulong(_MAX_NODES), zero, zero) == 0)


def bind_memory(node: int | None) -> bool:
    """Bind this thread's memory to `node`, or unbind it. False if that is denied, as in unprivileged Docker."""
    mask = _NodeMask()
    if node is not None:
        mask[node // 64] = 1 << node % 64
    return _mempolicy(0, ctypes.c_long(_MPOL_DEFAULT if node is None else _MPOL_BIND), mask)


def bound_nodes() -> list[int] | None:
    """The nodes that this thread's memory is bound to: empty if unbound, None if asking is denied."""
    mode, mask = ctypes.c_int(), _NodeMask()
    if not _mempolicy(1, ctypes.byref(mode), mask):
        return None
    if mode.value != _MPOL_BIND:
        return []
    return [node for node in range(_MAX_NODES) if mask[node // 64] >> node % 64 & 1]


def masks_of(ids: Iterable[int | str]) -> list[list[int]]:
    """The CPUs that each of these threads or processes may use."""
    masks = []
    for task in ids:
        with contextlib.suppress(ProcessLookupError):
            masks.append(sorted(os.sched_getaffinity(int(task))))
    return masks


def bind(cpus: Sequence[int] | None, node: int | None) -> bool:
    """Place this thread, and so whatever it starts next. False if the memory stays unbound against the plan."""
    if cpus is not None:
        os.sched_setaffinity(0, cpus)
    return node is None or bind_memory(node)


def die_with_parent() -> None:
    signal_at_parents_end(signal.SIGKILL)


def signal_at_parents_end(number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def adopt_orphans() -> None:
    """Keep descendants in this process's tree even when they daemonise."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(ancestor: int) -> dict[int, int]:
    """Every live process below `ancestor`, with its process group."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit():
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb", buffering=0) as stat:
                state, parent, group = stat.read(512).rpartition(b")")[2].split()[:3]
                if state != b"Z":
                    children.setdefault(int(parent), []).append((int(name), int(group)))
    found: dict[int, int] = {}
    waiting = [ancestor]
    while waiting:
        for pid, process_group in children.get(waiting.pop(), []):
            found[pid] = process_group
            waiting.append(pid)
    return found


def kill_descendants() -> None:
    """Kill and reap all that this process started, stopped ones too. Needs `adopt_orphans` first."""
    while True:
        for pid in descendants(os.getpid()):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        try:
            # Never blocks: another thread may reap the last of those that were killed.
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.005)
        except ChildProcessError:
            return


def cpu_flags() -> str:
    with open("/proc/cpuinfo") as cpuinfo:
        return next((line for line in cpuinfo if line.startswith(("flags", "Features"))), "")
