"""Says of a thread's stack whether it only waits, and which of the user's lines it is at."""

from __future__ import annotations

import os
import traceback
from types import FrameType
from typing import NamedTuple

from tuner._runtime.base.libraries import OWN_FOLDER, installed_name, is_standard, is_the_users

# A thread whose innermost Python is in one of these waits for another, or for a request.
_WAITING = (
    *("/threading.py", "/queue.py", "/selectors.py", "/socketserver.py", "/asyncio/runners.py"),
    *("/asyncio/base_events.py", "/concurrent/futures/thread.py", "/multiprocessing/connection.py"),
)


class Place(NamedTuple):
    """At least one of the two is known."""

    own_line: str | None
    library_function: str | None


def is_idle(frame: FrameType) -> bool:
    return is_standard(frame.f_code.co_filename) and frame.f_code.co_filename.endswith(_WAITING)


def place_of(innermost: FrameType) -> Place | None:
    """None within tune. Of the libraries' functions, it names the innermost public one that is not torch's."""
    if innermost.f_code.co_filename.startswith(OWN_FOLDER):
        return None
    called, own_line = [], None
    for frame, line in traceback.walk_stack(innermost):
        code = frame.f_code
        if is_the_users(code.co_filename):
            own_line = f"{code.co_name} ({os.path.basename(code.co_filename)}:{line})"
            break
        if not code.co_filename.startswith(OWN_FOLDER):
            called.append((code.co_name, installed_name(code.co_filename) or "", code.co_filename))
    telling = [each for each in called if each[0][0].isalpha() and each[1] and not each[1].startswith("torch/")]
    for name, installed, file in telling[:1] or called[-1:]:
        return Place(own_line, f"{name} ({installed or os.path.basename(file)})")
    return Place(own_line, None) if own_line else None
