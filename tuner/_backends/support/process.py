"""Keeps the rest of the program from noticing that a model is being prepared."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import random
import signal
import threading
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, Callable
from unittest import mock

import torch

# One thread prepares at a time, since Dynamo's settings are the whole process's.
PREPARING = threading.RLock()
_LIBRARIES = ("torch", "intel_extension_for_pytorch", "IPEX")


@contextlib.contextmanager
def undisturbed(*, imports: bool = False) -> Iterator[None]:
    """Meanwhile this thread rewinds no random generator and is silent, and a signal handler's exception gets out.

    With `imports`, that exception waits until the end, since a library that is half imported stays broken.
    """
    thread = _ThisThread()
    with PREPARING, contextlib.ExitStack() as stack:
        stack.enter_context(_signals_heard(waits=imports))
        stack.enter_context(_silenced(thread))
        # The compilers draw nothing, but put the generators back all the same, over other threads' draws.
        for owner, name in ((random, "setstate"), (torch.random, "set_rng_state"), (torch, "set_rng_state")):
            stack.enter_context(mock.patch.object(owner, name, thread.ignoring(getattr(owner, name))))
        # Since torch 2.12, this tells every thread that it is being compiled.
        if hasattr(torch.compiler, "_compile_session_context"):
            stack.enter_context(mock.patch.object(torch.compiler, "_compile_session_context", contextlib.nullcontext))
        yield


def is_from_signal_handler(error: BaseException) -> bool:
    """Such an exception is the program's own, wherever it lands. A handler is given the frame that it interrupts."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # One that was held back has lost that frame, but has passed through our own handler.
    if any(frame.f_globals is globals() and frame.f_code.co_name == "listen" for frame in frames):
        return True
    for interrupted, frame in zip(frames, frames[1:]):
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value]
        if any(value is interrupted for value in values):
            return True
    return False


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """OpenMP's threads spin after their work, and would take the cores from a runtime that has threads of its own."""
    threads, set_threads = torch.get_num_threads(), _openmp_setter()
    set_threads(1)
    try:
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
    loggers = [logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith(_LIBRARIES)]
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


@contextlib.contextmanager
def _signals_heard(*, waits: bool) -> Iterator[None]:
    """Compilers catch any exception, and wrap it or drop it. One from a signal handler is raised again at the end."""
    raised: list[BaseException] = []

    def listen(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            raised.append(error)
            if not waits:
                raise

    is_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    for number in handlers:
        signal.signal(number, listen)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is listen:
                signal.signal(number, handler)
        if raised:
            raise raised[0]
