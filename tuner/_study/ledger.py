"""Every paired measurement of a study, each stored as soon as it is made."""

import statistics
import threading
from dataclasses import dataclass, replace

from tuner._core.failures import Cause
from tuner._measure.interface import Measurement, Purpose, Request
from tuner._results.result import Pair, Trial
from tuner._space.catalog.model import backend_in
from tuner._space.space import key_of
from tuner._space.values import Settings
from tuner._storage.store import Store
from tuner._study.estimates import FRESH_PAIR, seconds_alone

# Fitting is cubic in the observations, and a long study's slow trials say little about its best.
_MOST_TRIALS = 100


@dataclass(frozen=True)
class Observation:
    settings: Settings
    reference: Settings
    log_ratio: float
    # Of a trial. Trials share their reference's luck: with their neighbours, or with all if it was kept running.
    number: int | None = None


class Ledger:
    """The trials are kept by Optuna, and the other pairs beside them."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self.trials, self._pairs, self.watch = store.trials(), store.pairs(), store.watch()
        self._timed_trials, self._seconds = 0, dict[str, float]()
        # Once a result is final, any later claim needs pairs of its own.
        stored = store.result()
        spent = sum(stored.trials.values()) if stored and stored.is_final else -1
        self._unused = [pair for pair in self.pairs(Purpose.CLAIM) if pair.after_trials > spent]

    def pairs(self, purpose: Purpose) -> list[Pair]:
        return [pair for pair in self._pairs if pair.purpose is purpose]

    def observations(self) -> list[Observation]:
        """What the choice may rest on. The pairs behind a claim are never among them."""
        ran = sorted((each for each in self.trials if each.log_ratio is not None), key=lambda each: each.log_ratio or 0)
        baseline = self.trials[0].settings
        found = [Observation(each.settings, baseline, each.log_ratio or 0, each.number) for each in ran[:_MOST_TRIALS]]
        pairs = (pair for pair in self.pairs(Purpose.CHOICE) if not pair.measurement.failure)
        return found + [Observation(each.settings, each.reference, each.measurement.log_ratio) for each in pairs]

    def relative_seconds(self, settings: Settings) -> float:
        """How long a launch of their backend takes, beside a usual one. A first fills caches, so the least counts."""
        if self._timed_trials != len(self.trials):
            self._timed_trials, self._seconds = len(self.trials), _relative_seconds(self.trials)
        return self._seconds.get(backend_in(settings).name, 1.0)

    def pair_seconds(self) -> float:
        """How long a comparison of usual settings takes."""
        pairs = [each for each in self.pairs(Purpose.CHOICE) if each.measurement.sample]
        if not pairs:
            return FRESH_PAIR * statistics.median(map(seconds_alone, self.trials))
        return statistics.fmean(
            2
            * each.measurement.seconds
            / (self.relative_seconds(each.settings) + self.relative_seconds(each.reference))
            for each in pairs
        )

    def add(self, request: Request, measurement: Measurement) -> None:
        """A failure that says nothing about the settings is not kept, so that a resume tries them again.

        Settings that screening had no time for are kept, since a short study has no time for their trial either.
        """
        if measurement.watch:
            self.watch = measurement.watch
            self._store.save_watch(self.watch)
        is_passing = measurement.failure and measurement.failure.is_passing
        is_late = request.purpose is Purpose.SCREEN and was_late(measurement)
        if request.purpose in (Purpose.WATCH, Purpose.TRIAL) or (is_passing and not is_late):
            return
        sides, kept = (request.plan.settings, request.reference.settings), replace(measurement, log="")
        pair = Pair(*sides, request.purpose, request.whole, kept, len(self.trials))
        with self._lock:
            self._pairs.append(pair)
            self._store.save_pairs(self._pairs)

    def take(self, request: Request) -> Measurement | None:
        """A stored pair of a claim that was cut short. Each is used once, or one observation would count twice."""
        sides = key_of(request.plan.settings), key_of(request.reference.settings)
        with self._lock:
            for pair in self._unused:
                is_alike = (pair.purpose, pair.whole) == (request.purpose, request.whole)
                if is_alike and (key_of(pair.settings), key_of(pair.reference)) == sides:
                    self._unused.remove(pair)
                    return pair.measurement
        return None


def was_late(measurement: Measurement) -> bool:
    failure = measurement.failure
    return bool(failure and failure.cause is Cause.TIMEOUT and not failure.in_reference)


def _relative_seconds(trials: list[Trial]) -> dict[str, float]:
    timed = sorted((each for each in trials if each.sample and each.seconds > 0), key=seconds_alone, reverse=True)
    usual = statistics.median(map(seconds_alone, timed)) if timed else 1.0
    return {backend_in(each.settings).name: max(1.0, seconds_alone(each) / usual) for each in timed}
