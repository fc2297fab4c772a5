"""Puts into words why a model is not on the fast path, and where in the user's code that is."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable

from tuner._runtime.backends.interface import Refusal, gist
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.libraries import OWN_FOLDER, is_the_users
from tuner._runtime.fast_path.engine import Declined


def reason_for(problem: Exception) -> str:
    if isinstance(problem, (Refusal, WrongAnswer, Declined)):
        return str(problem)
    return f"the backend failed with {type(problem).__name__}: {gist(problem)}"


def users_line(frames: Iterable[tuple[str, int | None]]) -> str | None:
    """Of the innermost of these files and lines that belongs to no library."""
    for file, line in frames:
        if is_the_users(file):
            return f"{os.path.basename(file)}:{line}"
    return None


def calling_line() -> str | None:
    return users_line((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))


def own_fault(error: Exception) -> str:
    """For an exception that was raised in tune's code."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.startswith(OWN_FOLDER)]
    where = f" at {frames[-1].filename.removeprefix(OWN_FOLDER)}:{frames[-1].lineno}" if frames else ""
    return f"tune itself raised {type(error).__name__}{where}, through no fault of your program: {gist(error)}"
