"""Remembers what preparing a model costs with empty caches, for the trials that find them filled."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

from tuner._runtime.backends.support import cache, conversions
from tuner._runtime.fast_path.context import Context

_REMEMBERED = 5


def at_a_first_start(contexts: Sequence[Context], seconds: float) -> float:
    """`seconds` is what this start took."""
    backend, dtype = contexts[0].backend, contexts[0].options.dtype
    # The other backends keep nothing on disk, so every start costs them the same.
    if not (seconds and (backend.compiles or backend.own_runtime)) or (root := cache.folder("first-starts")) is None:
        return seconds
    prepared = sorted(part for context in contexts for part in list(context.prepared))
    file = root / cache.key(prepared, backend.name, dtype, torch.get_num_threads())
    earlier = _earlier(file)
    if not (conversions.MADE or backend.has_built()):
        return max(seconds, statistics.median_low(earlier or [0.0]))
    # It takes no longer than the work in it, unless the process was stopped or the host was busy.
    with contextlib.suppress(OSError):
        file.write_text(" ".join(map(str, [*earlier, min(seconds, sum(os.times()[:4]))][-_REMEMBERED:])))
    return seconds


@functools.cache
def _earlier(file: Path) -> list[float]:
    """As they were before this process, which reports several times."""
    with contextlib.suppress(OSError, ValueError):
        return list(map(float, file.read_text().split()))
    return []
