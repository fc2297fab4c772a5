"""In a protected trial, keeps signals from interrupting the system calls that the supervisor holds.

A held call fails with EINTR if a signal arrives before the supervisor has received it. Python does not expect that of
these functions, since the kernel never interrupts them otherwise.
"""

from __future__ import annotations

import importlib
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_signal = importlib.import_module("_signal")
_EVERY_SIGNAL = _signal.valid_signals()
_OS_FUNCTIONS = (
    *("mkdir", "mkfifo", "mknod", "link", "symlink", "rename", "replace", "remove", "unlink", "rmdir"),
    *("chmod", "chown", "lchown", "truncate", "utime", "setxattr", "removexattr"),
)


class _Uninterrupted:
    """Like the built-in function that it stands for, it does not turn into a method within a class."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__, self.__name__ = function, function.__name__
        self.__module__ = "os"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _EVERY_SIGNAL)
            return self.__wrapped__(*args, **kwargs)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    def __reduce__(self) -> str:
        return str(self.__name__)


def _as_method(function: _Uninterrupted) -> Any:
    def method(*args: Any) -> Any:
        return function(*args)

    return method


def _protect_sockets() -> None:
    import socket

    for name in ("bind", "listen", "connect", "connect_ex"):
        setattr(socket.socket, name, _as_method(_Uninterrupted(getattr(socket.socket, name))))


def install() -> None:
    """Importing `socket` takes milliseconds, so that waits until the program has a signal handler."""
    for name in _OS_FUNCTIONS:
        original = getattr(os, name)
        setattr(os, name, _Uninterrupted(original))
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in supported:
                supported.add(getattr(os, name))
    set_handler = _signal.signal

    def set_first_handler(number: int, handler: Any) -> Any:
        if _signal.signal is set_first_handler:
            vars(_signal)["signal"] = set_handler
            _protect_sockets()
        return set_handler(number, handler)

    set_first_handler.__doc__ = set_handler.__doc__
    vars(_signal)["signal"] = set_first_handler
