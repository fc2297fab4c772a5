"""The further warm-up of a reference whose time gives a reported gain.

glibc's heap takes some steps to settle, and until then the baseline faults more memory in than it will later.
"""

_MOST_STEPS = 5
_MOST_SECONDS = 6.0


def settling_steps(step_seconds: float) -> int:
    """How many more steps of this length it makes before it is timed."""
    if _MOST_STEPS * step_seconds <= _MOST_SECONDS:
        return _MOST_STEPS
    return int(_MOST_SECONDS / step_seconds)
