"""Lets a thread look at another at a random moment, rather than when that one lets go of the GIL.

Python that holds the GIL would otherwise be charged to the next function that calls torch.
"""

from __future__ import annotations

import ctypes
import random
import sys
import threading
import time
from collections.abc import Iterator

# The program's own threads take turns as usual for this long, which is most of the time.
_PAUSE_SECONDS = 0.02
_AT_ONCE = 1e-6
_PR_SET_TIMERSLACK = 29


def random_moments(stopped: threading.Event) -> Iterator[None]:
    """Yields about 45 times a second, until the event is set."""
    # The kernel would stretch each of this thread's waits by 50 microseconds.
    ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))
    draws = random.Random(0)
    while not stopped.wait(_PAUSE_SECONDS):
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_AT_ONCE)
        time.sleep(draws.uniform(0, usual))
        sys.setswitchinterval(usual)
        yield
