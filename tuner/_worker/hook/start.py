"""What happens when a hooked program has imported torch."""

from __future__ import annotations

import os

from tuner._core.messages import decode
from tuner._core.tolerance import Tolerance
from tuner._worker.hook import loaders
from tuner._worker.hook.events import Events, Listener
from tuner._worker.options import HOOK, LOADER_WORKERS, ModelOptions
from tuner._worker.protocol import TRIAL


def start() -> None:
    listeners: list[Listener] = []
    is_on, in_trial = bool(os.environ.get(HOOK)), TRIAL in os.environ
    workers = os.environ.get(LOADER_WORKERS) if is_on else None
    if workers and not workers.isdecimal():
        raise ValueError(f"{LOADER_WORKERS} is {workers!r}, but must be a whole number")
    if is_on and (options := ModelOptions.from_environment()) != ModelOptions():
        from tuner._worker.hook.models import ModelSettings

        listeners.append(ModelSettings(options, Tolerance.from_environment()))
    if workers or in_trial:
        loaders.patch(int(workers) if workers else None)
    if in_trial:
        from tuner._worker.hook.trial import Trial

        listeners += Trial(decode(os.environ[TRIAL])).listeners
    if listeners:
        Events(listeners)
