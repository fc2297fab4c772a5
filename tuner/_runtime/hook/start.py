"""What happens when a hooked program has imported torch."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Callable

from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.reasons import own_fault
from tuner._runtime.hook.events import Events, Listener
from tuner._runtime.hook.threads import OwnThreads
from tuner._runtime.options import HOLD_THREADS, HOOK, RETIRED, ModelOptions


def _say(error: Exception) -> None:
    print(f"tune: no further model is changed, since {own_fault(error)}.", file=sys.stderr)


def held_threads() -> int | None:
    if not (os.environ.get(HOOK) and os.environ.get(HOLD_THREADS) == "true"):
        return None
    count = sys.modules["tune_start"].THREADS_AT_START.partition(",")[0]
    return int(count) if count else None


def start() -> None:
    if count := held_threads():
        OwnThreads(count)
    listen()


def listen(others: Sequence[Listener] = (), on_fault: Callable[[Exception], None] = _say) -> None:
    """`others` hear of the program's calls too, once its models have their settings."""
    listeners: list[Listener] = []
    is_on = bool(os.environ.get(HOOK))
    for variable in filter(os.environ.get, RETIRED if is_on else ()):
        print(f"tune: the hook no longer applies {variable}.", file=sys.stderr)
    if is_on and (options := ModelOptions.from_environment()) != ModelOptions():
        from tuner._runtime.hook.models import ModelSettings

        listeners.append(ModelSettings(options, Tolerance.from_environment()))
    if listeners or others:
        Events([*listeners, *others], on_fault)
