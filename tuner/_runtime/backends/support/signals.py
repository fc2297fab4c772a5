"""Lets an exception from one of the program's signal handlers get out of code that would drop it."""

from __future__ import annotations

import ctypes
import importlib
import signal
import threading
import traceback
from types import FrameType
from typing import Any

# The `signal` module turns each number and handler into an enum, which is too slow for every call of a model.
_signal = importlib.import_module("_signal")
_NUMBERS = range(1, signal.NSIG)
_sigaction = ctypes.PyDLL(None).sigaction
# Larger than `struct sigaction` on any Linux.
_Action = ctypes.c_char * 256
# Those whose handlers are in place.
_listening: list[SignalsHeard] = []


class SignalsHeard:
    """Compilers and Dynamo's guards catch any exception. One from a signal handler is raised again at the end.

    With `waits`, it is raised only then.
    """

    def __init__(self, *, waits: bool = False) -> None:
        self._waits = waits
        self._handlers: dict[int, Any] = {}
        self._raised: list[tuple[BaseException, tuple[Any, ...]]] = []

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        handlers = zip(_NUMBERS, map(_signal.getsignal, _NUMBERS))
        self._handlers = {number: handler for number, handler in handlers if callable(handler)}
        try:
            _listening.append(self)
            for number in self._handlers:
                _set_handler(number, self._listen)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.put_back()
        if self._raised:
            # Dynamo adds to the message of an exception that passes through it.
            self._raised[0][0].args = self._raised[0][1]
            try:
                raise self._raised[0][0]
            # Its traceback holds this object, and the cycle would keep the interrupted frames alive.
            finally:
                self._raised.clear()

    def put_back(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._listen:
                _set_handler(number, handler)
        if self in _listening:
            _listening.remove(self)

    def _listen(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handlers[number](number, frame)
        except BaseException as error:
            self._raised.append((error, error.args))
            # In this module, it would keep the handlers from being put back.
            if not (self._waits or (frame and frame.f_globals is globals())):
                raise


def restore_handlers() -> None:
    """For the child of another thread, in which the main thread's call never ends."""
    for each in _listening[::-1]:
        each.put_back()


def is_from_signal_handler(error: BaseException) -> bool:
    """Such an exception is the program's own, wherever it lands. A handler is given the frame that it interrupts."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_globals is globals() for frame in frames):
        return True
    for interrupted, frame in zip(frames, frames[1:]):
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value]
        if any(value is interrupted for value in values):
            return True
    return False


def _set_handler(number: int, handler: Any) -> None:
    """Changes only Python's handler. The kernel keeps its flags, and any handler that a native library has set."""
    action = _Action()
    _sigaction(number, None, action)
    _signal.signal(number, handler)
    _sigaction(number, action, None)
