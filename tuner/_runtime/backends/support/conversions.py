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


class Converting(Exception):
    """A model is being converted. Ask for it again once that is done."""

    def __init__(self, name: str, fill: Callable[[Path], None]) -> None:
        super().__init__(name)
        self.folder: Path | None = None
        self.problem: Exception | None = None
        self._is_awaited, self._done = True, threading.Event()
        earlier = next(reversed(_state.conversions.values()), None)
        threading.Thread(target=self._run, args=(name, fill, earlier), name="tune", daemon=True).start()

    def is_done(self) -> bool:
        return self._done.is_set()

    def wait(self) -> None:
        """For this one, and so for all that began before it."""
        self._done.wait()

    def go_on_alone(self) -> None:
        """No call may come to end the converter afterwards."""
        self._is_awaited = False

    def _run(self, name: str, fill: Callable[[Path], None], earlier: Converting | None) -> None:
        try:
            if earlier:
                earlier.wait()
            self.folder = cache.store(name, fill)
        except _Outdated:
            pass
        except Exception as error:
            self.problem = error.with_traceback(None)
        finally:
            self._done.set()
            if not self._is_awaited:
                end_converter()


class _Outdated(Exception):
    """The weights were written to while they were being converted."""


class _Converter:
    def __init__(self) -> None:
        # Without tune's variables it gets no hook.
        env = {name: text for name, text in os.environ.items() if not name.startswith("TUNE_")}
        theirs, self._lifeline = os.pipe()
        command = [sys.executable, "-c", _START, str(theirs), _PACKAGE_ROOT, *map(os.path.abspath, sys.path)]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        self._process = subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=nowhere, env=env, pass_fds=[theirs], start_new_session=True
        )
        os.close(theirs)

    def owns(self, draft: Path) -> None:
        os.write(self._lifeline, _line(draft))

    def ask(self, folder: Path) -> bytes:
        """Its answer, which is empty if it has died."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(_line(folder))
        return self._process.stdout.readline()

    def let_go(self) -> None:
        os.close(self._lifeline)

    def end(self) -> None:
        with self._process:
            self.let_go()


class _State:
    def __init__(self) -> None:
        self.conversions: dict[str, Converting] = {}
        # It is started for the first model that is not in the cache, and kept for the others of the same call.
        self.converter: _Converter | None = None
        self.lock = threading.RLock()


_state = _State()
_inherited: list[_State] = []


def converted(
    parts: Any, function: Function, job: Callable[[], dict[str, Any]], is_current: Callable[[], bool]
) -> Path:
    """The folder that the function makes of the job. `parts` are all that this depends on. Raises `Converting`."""
    name = cache.key(_VERSION, parts)
    if conversion := _state.conversions.get(name):
        if not conversion.is_done():
            raise conversion
        del _state.conversions[name]
        if conversion.problem:
            raise conversion.problem
    if folder := (conversion and conversion.folder) or cache.find(name):
        USED.add(name)
        return folder
    contents = job()

    def fill(draft: Path) -> None:
        MADE.add(name)
        in_converter(function, contents, draft, is_draft=True)
        if not is_current():
            raise _Outdated

    _state.conversions[name] = Converting(name, fill)
    raise _state.conversions[name]


def waited_for(find: Callable[[], T]) -> T:
    while True:
        try:
            return find()
        except Converting as conversion:
            conversion.wait()


def in_converter(function: Function, job: dict[str, Any], folder: Path, *, is_draft: bool = False) -> None:
    """Has the converter call the function with a copy of the job. Raises `Refusal`."""
    with _state.lock:
        own = _state.converter = _state.converter or _Converter()
        reply = b""
        try:
            if is_draft:
                own.owns(folder)
            torch.save((function, job), folder / converter.JOB)
            reply = own.ask(folder)
        finally:
            # A late answer would be taken for that to the next job.
            if not reply:
                _state.converter = None
                own.end()
    if problem := json.loads(reply) if reply else "the converter ended without an answer":
        raise Refusal(f"the backend cannot convert it: {problem}")
    (folder / converter.JOB).unlink()


def end_converter() -> None:
    """Unless it has work."""
    if _state.converter and _state.lock.acquire(blocking=False):
        try:
            if _state.converter and all(each.is_done() for each in list(_state.conversions.values())):
                own, _state.converter = _state.converter, None
                own.end()
        finally:
            _state.lock.release()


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
