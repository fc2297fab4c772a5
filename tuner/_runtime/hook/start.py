"""What happens when a hooked program has imported torch."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.hook import loaders
from tuner._runtime.hook.events import Events, Listener
from tuner._runtime.options import HOOK, LOADER_WORKERS, ModelOptions


def start(others: Sequence[Listener] = ()) -> None:
    """`others` hear of the program's calls too, once its models have their settings."""
    listeners: list[Listener] = []
    is_on = bool(os.environ.get(HOOK))
    workers = os.environ.get(LOADER_WORKERS) if is_on else None
    if workers and not workers.isdecimal():
        raise ValueError(f"{LOADER_WORKERS} is {workers!r}, but must be a whole number")
    if is_on and (options := ModelOptions.from_environment()) != ModelOptions():
        from tuner._runtime.hook.models import ModelSettings

        listeners.append(ModelSettings(options, Tolerance.from_environment()))
    if workers or others:
        loaders.patch(int(workers) if workers else None)
    if listeners or others:
        Events([*listeners, *others])
