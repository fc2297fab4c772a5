"""Tells how much of a program's time goes to waiting for its DataLoaders."""

from __future__ import annotations

import statistics
import time
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

# Fewer batches would be mostly warm-up.
_FEWEST_BATCHES = 6


class LoadingTime:
    def __init__(self) -> None:
        # When each batch was asked for, and when it came.
        self._batches: list[tuple[float, float]] = []
        original = _BaseDataLoaderIter.__next__

        def timed(iterator: Any) -> Any:
            began = time.monotonic()
            batch = original(iterator)
            self._batches.append((began, time.monotonic()))
            return batch

        _BaseDataLoaderIter.__next__ = timed  # type: ignore[method-assign,assignment]

    def share(self) -> float | None:
        """On the high side: every slow batch after the first counts, and no slow step does."""
        batches = self._batches[1:]
        if len(batches) < _FEWEST_BATCHES:
            return None
        waiting = statistics.fmean(ended - began for began, ended in batches)
        working = statistics.median(later[0] - earlier[1] for earlier, later in zip(batches, batches[1:]))
        return waiting / (waiting + working)
