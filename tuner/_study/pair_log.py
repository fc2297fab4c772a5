"""Keeps each measurement of the finals as it is made, and hands it back when they are resumed.

The finals ask the same questions as long as they get the same answers, so replaying the answers resumes them.
"""

import threading
from dataclasses import replace

from tuner._measure.interface import Measurement, Request
from tuner._results.result import Pair
from tuner._space.space import key_of
from tuner._storage.store import Store


class PairLog:
    def __init__(self, store: Store, trials: int) -> None:
        self._store, self._trials = store, trials
        self._pairs = store.pairs(trials)
        self._unused = list(self._pairs)
        self._lock = threading.Lock()

    def take(self, request: Request) -> Pair | None:
        """Each stored pair is used once, since two uses would count one observation twice."""
        asked = key_of(request.plan.settings), key_of(request.reference.settings), request.fresh, request.sliced
        with self._lock:
            for index, pair in enumerate(self._unused):
                if (
                    key_of(pair.settings),
                    key_of(pair.reference),
                    pair.fresh,
                    pair.sliced,
                ) == asked and pair.whole == request.whole:
                    return self._unused.pop(index)
        return None

    def add(self, request: Request, measurement: Measurement) -> None:
        failure = measurement.failure
        if failure and failure.is_passing:
            return
        plans = request.plan.settings, request.reference.settings
        with self._lock:
            kept = replace(measurement, log="")
            self._pairs.append(Pair(*plans, request.fresh, request.sliced, kept, kept.seconds, request.whole))
            self._store.save_pairs(self._trials, self._pairs)
