"""How long a study will take, as far as that can be said before anything has run."""

import math

from tuner._measure.job import Job
from tuner._space.space import Space
from tuner._study.screening import can_be_screened
from tuner._study.thresholds import DEFAULT_TRIALS, expected_launches, usual_seconds

# Rough: start-up and turns on a server core of the last years, for ResNet-50 and for a program of its size.
_LAUNCH_SECONDS = {"train": 4, "infer": 4}
_PROGRAM_SECONDS = 20
_SERVER_SECONDS = 45


def measurements(space: Space, trials: int | None) -> int:
    combinations = math.prod(len(axis.values) for axis in space.axes.values())
    return expected_launches(min(trials or DEFAULT_TRIALS, combinations + 1))


def forecast(job: Job, space: Space, trials: int | None, timeout: float | None) -> tuple[float | None, str]:
    """The seconds, where they can be told, and a sentence."""
    count, context = measurements(space, trials), space.context
    if trials is None and timeout is None and can_be_screened(space):
        seconds = usual_seconds(context)
        return seconds, f"It should take at most {_in_words(seconds)}, and longer if the work is slow to start."
    if context.command and not context.hooked:
        limit = f", within {_in_words(timeout)}" if timeout else ""
        return timeout, f"It takes up to about {2 * count} times as long as one run of the command{limit}."
    each = _SERVER_SECONDS if context.serves else _PROGRAM_SECONDS
    seconds = count * (each if context.command else _LAUNCH_SECONDS.get(job.target or "", each))
    if timeout and timeout < seconds:
        return timeout, f"It takes at most {_in_words(timeout)}."
    return seconds, f"It takes up to roughly {_in_words(seconds)} for a model of ResNet-50's size."


def _in_words(seconds: float) -> str:
    return f"{seconds:.0f} seconds" if seconds < 120 else f"{math.ceil(seconds / 60)} minutes"
