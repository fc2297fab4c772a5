"""Keeps the rest of the program from noticing that a model is being prepared."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import logging
import random
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Callable
from unittest import mock

import torch

from tuner._runtime.backends.support.signals import SignalsHeard

# One thread prepares at a time, since Dynamo's settings are the whole process's.
PREPARING = threading.RLock()
_LIBRARIES = ("torch", "intel_extension_for_pytorch", "IPEX")
# It switches itself off at its first record. With a filter in the way, torch would go on composing records.
_TRACE_LOG = "torch.__trace"


@contextlib.contextmanager
def undisturbed(*, imports: bool = False) -> Iterator[None]:
    """Meanwhile this thread rewinds no random generator and is silent, and a signal handler's exception gets out.

    With `imports`, that exception waits until the end, since a library that is half imported stays broken.
    """
    thread = _ThisThread()
    with PREPARING, contextlib.ExitStack() as stack:
        stack.enter_context(SignalsHeard(waits=imports))
        stack.enter_context(_silenced(thread))
        if imports:
            stack.enter_context(without_collections())
        # The compilers draw nothing, but put the generators back all the same, over other threads' draws.
        for owner, name in ((random, "setstate"), (torch.random, "set_rng_state"), (torch, "set_rng_state")):
            stack.enter_context(mock.patch.object(owner, name, thread.ignoring(getattr(owner, name))))
        # Since torch 2.12, this tells every thread that it is being compiled.
        if hasattr(torch.compiler, "_compile_session_context"):
            stack.enter_context(mock.patch.object(torch.compiler, "_compile_session_context", contextlib.nullcontext))
        yield


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For a few seconds in which many objects are made. Each full collection would walk all of the program's."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """OpenMP's threads spin after their work, and would take the cores from a runtime that has threads of its own."""
    threads, set_threads = torch.get_num_threads(), _openmp_setter()
    try:
        set_threads(1)
        yield
    finally:
        set_threads(threads)


@functools.cache
def _openmp_setter() -> Callable[[int], object]:
    """Unlike `torch.set_num_threads`, it acts on the calling thread alone. Not every torch is built with OpenMP."""
    return getattr(ctypes.PyDLL(None), "omp_set_num_threads", int)


class _ThisThread:
    """A filter, for logging and for warnings, that picks out the thread which made it."""

    def __init__(self) -> None:
        self._id = threading.get_ident()

    def match(self, message: str = "") -> bool:
        return threading.get_ident() == self._id

    def filter(self, record: logging.LogRecord) -> bool:
        return not self.match()

    def ignoring(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def for_other_threads(*args: Any, **kwargs: Any) -> Any:
            return None if self.match() else function(*args, **kwargs)

        return for_other_threads


@contextlib.contextmanager
def _silenced(thread: _ThisThread) -> Iterator[None]:
    """Compilers print pages when they fail. The refusal says why in one line."""
    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith(_LIBRARIES)]
    loggers = [logging.getLogger(name) for name in names if name != _TRACE_LOG]
    filterers = [*loggers, *(handler for logger in loggers for handler in logger.handlers)]
    ignored: Any = ("ignore", thread, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, ignored)
    for each in filterers:
        each.addFilter(thread)
    try:
        yield
    finally:
        for each in filterers:
            each.removeFilter(thread)
        with contextlib.suppress(ValueError):
            filters.remove(ignored)
