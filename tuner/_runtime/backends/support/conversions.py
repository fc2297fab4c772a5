"""The program's side of converting: it finds a converted model, or has the converter make one in the background."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Callable, TypeVar

import torch

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support import cache, converter

T = TypeVar("T")
Function = Callable[[dict[str, Any], Path], None]
# Raised whenever a model is converted in another way.
_VERSION = 6
_PACKAGE_ROOT = str(Path(__file__).parents[4])
_START = f"import sys; sys.path[:] = sys.argv[2:]; import {converter.__name__} as c; c.main(int(sys.argv[1]))"
# The names of the models that this process has asked for, and of those among them that it had to convert.
USED: set[str] = set()
MADE: set[str] = set()


class Unconvertible(Refusal):
    """The converter has failed on it."""


class Converting(Exception):
    """A model is being converted. Ask for it again once that is done."""

    def __init__(self) -> None:
        self._pending = list(_state.conversions.values())

    def is_done(self) -> bool:
        return all(each.done.is_set() for each in self._pending)

    def wait(self) -> None:
        for each in self._pending:
            each.done.wait()

    def go_on_alone(self) -> None:
        """No call may come to end the converter afterwards."""
        for each in self._pending:
            each.is_awaited = False


class _Conversion:
    """It has taken its copy of the job once it is made, so the program may then write to its weights."""

    def __init__(self, name: str, function: Function, job: dict[str, Any], is_current: Callable[[], bool]) -> None:
        self.folder: Path | None = None
        self.problem: Exception | None = None
        self.done, self.is_awaited = threading.Event(), True
        self._name, self._copied = name, threading.Event()
        self._order: Any = function, job, is_current
        _state.conversions[name] = self
        threading.Thread(target=self._run, name="tune", daemon=True).start()
        self._copied.wait()

    def _run(self) -> None:
        try:
            self.folder = cache.store(self._name, self._fill, before_waiting=self._let_go)
        except _Outdated:
            pass
        except Exception as error:
            self.problem = error.with_traceback(None)
        finally:
            self._let_go()
            self.done.set()
            if not self.is_awaited:
                end_converter()

    def _fill(self, draft: Path) -> None:
        self._copy_into(draft)
        self._let_go()
        MADE.add(self._name)
        _ask(draft)

    def _copy_into(self, draft: Path) -> None:
        if self._order is None:
            raise _Outdated
        function, job, is_current = self._order
        _converter().owns(draft)
        torch.save((function, job), draft / converter.JOB)
        if not is_current():
            raise _Outdated

    def _let_go(self) -> None:
        self._order = None
        self._copied.set()


class _Outdated(Exception):
    """The weights may no longer be those that the conversion is named after."""


class _Converter:
    def __init__(self) -> None:
        # Without tune's variables it gets no hook.
        env = {name: text for name, text in os.environ.items() if not name.startswith("TUNE_")}
        theirs, ours = os.pipe()
        self._lifeline = os.fdopen(ours, "wb", 0)
        command = [sys.executable, "-c", _START, str(theirs), _PACKAGE_ROOT, *map(os.path.abspath, sys.path)]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        self._process = subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=nowhere, env=env, pass_fds=[theirs], start_new_session=True
        )
        os.close(theirs)

    def owns(self, draft: Path) -> None:
        self._lifeline.write(_line(draft))

    def ask(self, folder: Path) -> bytes:
        """Its answer, which is empty if it has died."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(_line(folder))
        return self._process.stdout.readline()

    def let_go(self) -> None:
        self._lifeline.close()

    def end(self) -> None:
        """In words, since a fork may have kept the lifeline open."""
        with self._process, self._lifeline, contextlib.suppress(BrokenPipeError):
            self._lifeline.write(b"null\n")


class _State:
    def __init__(self) -> None:
        self.conversions: dict[str, _Conversion] = {}
        # It is started for the first model that is not in the cache, and kept for the others of the same call.
        self.converter: _Converter | None = None
        # One is held to start or end the converter, and the other while it works on a job.
        self.changing, self.asking = threading.Lock(), threading.Lock()


_state = _State()
_inherited: list[_State] = []


def converted(
    parts: Any, function: Function, job: Callable[[], dict[str, Any]], is_current: Callable[[], bool]
) -> Path:
    """The folder that the function makes of the job. `parts` are all that this depends on. Raises `Converting`."""
    name = cache.key(_VERSION, parts)
    if conversion := _state.conversions.get(name):
        if not conversion.done.is_set():
            raise Converting
        del _state.conversions[name]
        if conversion.problem:
            raise conversion.problem
    if folder := (conversion and conversion.folder) or cache.find(name):
        USED.add(name)
        return folder
    _Conversion(name, function, job(), is_current)
    raise Converting


def waited_for(find: Callable[[], T]) -> T:
    while True:
        try:
            return find()
        except Converting as conversion:
            conversion.wait()


def in_converter(function: Function, job: dict[str, Any], folder: Path) -> None:
    """Has the converter call the function with a copy of the job, and waits. Raises `Refusal`."""
    _converter()
    torch.save((function, job), folder / converter.JOB)
    _ask(folder)


def _converter() -> _Converter:
    with _state.changing:
        own = _state.converter = _state.converter or _Converter()
    return own


def _ask(folder: Path) -> None:
    reply = b""
    with _state.asking:
        try:
            reply = _converter().ask(folder)
        finally:
            # A late answer would be taken for that to the next job.
            if not reply:
                _end()
    if problem := json.loads(reply) if reply else "the converter ended without an answer":
        raise Unconvertible(f"the backend cannot convert it: {problem}")
    (folder / converter.JOB).unlink()


def end_converter() -> None:
    """Unless it has work."""
    if _state.converter and _state.asking.acquire(blocking=False):
        try:
            _end(if_idle=True)
        finally:
            _state.asking.release()


def _end(*, if_idle: bool = False) -> None:
    with _state.changing:
        if _state.converter and (not if_idle or Converting().is_done()):
            own, _state.converter = _state.converter, None
            own.end()


def has_clients() -> bool:
    """Whether the process listens on a socket, so that requests may be waiting behind the present call."""
    ask, listens, size = ctypes.CDLL(None).getsockopt, ctypes.c_int(), ctypes.c_uint(ctypes.sizeof(ctypes.c_int))
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        ask(descriptor, socket.SOL_SOCKET, socket.SO_ACCEPTCONN, ctypes.byref(listens), ctypes.byref(size))
        if listens.value:
            return True
    return False


def _line(path: Path) -> bytes:
    return json.dumps(os.path.abspath(path)).encode() + b"\n"


def _leave_to_the_parent() -> None:
    global _state
    if _state.converter:
        _state.converter.let_go()
    # Dropping the parent's child process would warn that it is still running.
    _inherited.append(_state)
    _state = _State()


os.register_at_fork(after_in_child=_leave_to_the_parent)
