"""In a trial, notes the line at which a program sets a variable for its thread count, which may come before torch."""

from __future__ import annotations

import os
import sys

_WATCHED = (b"OMP_NUM_THREADS", b"MKL_NUM_THREADS")
# Between the program's line and `putenv`.
_OF_PYTHON = ("os", "collections.abc", "_collections_abc")

LINES: list[str] = []


def install() -> None:
    put = os.putenv

    def putenv(name: str | bytes, value: str | bytes, /) -> None:
        put(name, value)
        if os.fsencode(name) in _WATCHED:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in _OF_PYTHON:
                frame = frame.f_back
            place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            LINES[:] = [f"{os.fsdecode(name)}={os.fsdecode(value)} at {place}"]

    os.putenv = putenv  # type: ignore[assignment]
