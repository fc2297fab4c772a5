"""Makes a fork work as it would without tune. No thread pool survives one, and neither does a preparation."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from typing import Any

from tuner._runtime.backends.support.process import PREPARING
from tuner._runtime.backends.support.signals import restore_handlers

# A fork waits this long for another thread's preparation. A child that is made within one prepares nothing itself.
_PATIENCE_SECONDS = 20
_OMP_PAUSE_SOFT = 1
# How many forks lie between the program's first process and this one.
count = 0
_natives: weakref.WeakSet[Native] = weakref.WeakSet()
_forking = threading.local()


class Native:
    """Holds a runtime's object. A child never frees it, since that would wait for the parent's threads."""

    def __init__(self, value: Any) -> None:
        self.value = value
        _natives.add(self)


def _before() -> None:
    _forking.holds_the_lock = PREPARING.acquire(timeout=_PATIENCE_SECONDS)
    # A child would wait for ever for this thread's pool of GNU OpenMP, which the fast path may have started where the
    # program would not. Both processes start a new one when they need it. Other OpenMP runtimes see to this themselves.
    process = ctypes.CDLL(None)
    if hasattr(process, "omp_pause_resource_all") and not hasattr(process, "kmp_get_blocktime"):
        process.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _in_parent() -> None:
    if vars(_forking).pop("holds_the_lock", False):
        PREPARING.release()


def _in_child() -> None:
    global count
    count += 1
    for native in list(_natives):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))
    restore_handlers()
    _in_parent()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
