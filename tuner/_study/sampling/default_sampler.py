"""Chooses the next settings to try: seeds first, then the model's best guesses, last the leader's neighbours."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from tuner._results.result import Trial, is_fp32
from tuner._space.narrow import recipe
from tuner._space.space import THREADS, Axis, Space, key_of
from tuner._space.values import Settings, Value, as_number
from tuner._study.sampling.gaussian_process import GaussianProcess

T = TypeVar("T")
_ENUMERABLE = 2000
_RANDOM_CANDIDATES, _MOST_CANDIDATES = 150, 600
_LEADERS, _MOST_VALUES = 4, 32
# The fit is cubic in the trials, so a long study keeps its best and its latest.
_BEST_KEPT, _LATEST_KEPT = 70, 30
_NEIGHBOUR_SHARE = 0.15
_FP32_EVERY = 6


class Proposer:
    def __init__(self, space: Space, total: int, seed: int) -> None:
        self._space, self._total = space, total
        self._random = random.Random(seed)
        self._axes = [axis for axis in space.axes.values() if len(axis.values) > 1]
        self._model = GaussianProcess(space)
        # numpy's idle threads would spin into the next trial.
        self._threads = ThreadpoolController()
        # The leaders seldom change, and resolving their neighbours anew would be much of a proposal's time.
        self._known_neighbours: Callable[[object], dict[tuple[str, str], Settings | None]] = lru_cache(4 * _LEADERS)(
            lambda origin: {}
        )
        self._everything: list[Settings] | None = None
        if math.prod(len(axis.values) for axis in self._axes) <= _ENUMERABLE:
            names = [axis.name for axis in self._axes]
            choices = itertools.product(*(axis.values for axis in self._axes))
            self._everything = self._distinct(self._resolved(dict(zip(names, row, strict=True))) for row in choices)
        self._seeds = self._distinct([space.baseline, recipe(space), *self._spread()])

    @property
    def size(self) -> int | None:
        """How many distinct settings there are, where they are few enough to count."""
        return None if self._everything is None else len(self._distinct([*self._seeds, *self._everything]))

    def propose(self, trials: Sequence[Trial], running: Sequence[Settings] = ()) -> Settings | None:
        """Settings that have not been tried, or None when there are no more."""
        tried = {key_of(settings) for settings in [*(trial.settings for trial in trials), *running]}
        # A study that is resumed with more trials is past its seeds, though it would now draw others.
        if len(tried) < len(self._seeds) and (seeds := self._distinct(self._seeds, tried)):
            return seeds[0]
        if not self._axes:
            return None
        with self._threads.limit(limits=1):
            ranked = self._ranked(trials, running)
            leaders = ranked[:_LEADERS]
            if len(tried) % _FP32_EVERY == 0 and (alternatives := self._distinct(self._fp32_candidates(ranked), tried)):
                return alternatives[int(np.argmin(self._model.predict(alternatives)[0]))]
            candidates = []
            if leaders and len(tried) >= (1 - _NEIGHBOUR_SHARE) * self._total:
                candidates = self._distinct(self._neighbours(leaders[0].settings), tried)
            candidates = candidates or self._distinct(self._candidates(leaders), tried)
            # Nearly all of a space that is too large to list has been tried.
            candidates = candidates or self._distinct((n for t in trials for n in self._neighbours(t.settings)), tried)
            if not candidates:
                return None
            return candidates[int(np.argmax(self._model.predict(candidates)[1]))]

    def finalists(self, trials: Sequence[Trial], count: int) -> list[Trial]:
        """The best as measured and as modelled, in turn: one is lucky with noise, the other blind to narrow peaks."""
        eligible = [trial for trial in trials if trial.score < 0 and self._space.changes(trial.settings)]
        measured = sorted(eligible, key=lambda trial: trial.score)
        with self._threads.limit(limits=1):
            modelled = [trial for trial in self._ranked(trials, ()) if trial in eligible] if self._axes else measured
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(measured, modelled))
        return list({trial.number: trial for trial in in_turn if trial}.values())[:count]

    def _ranked(self, trials: Sequence[Trial], running: Sequence[Settings]) -> list[Trial]:
        """Fit the model, and order the trials that may win by its estimate of them."""
        by_score = sorted(trials, key=lambda trial: trial.score)
        kept = by_score[:_BEST_KEPT] + sorted(by_score[_BEST_KEPT:], key=lambda trial: trial.number)[-_LATEST_KEPT:]
        # Running trials count as middling, which steers parallel ones apart.
        middling = [by_score[len(by_score) // 2].score] * len(running)
        self._model.fit([*(trial.settings for trial in kept), *running], [*(trial.score for trial in kept), *middling])
        means = self._model.predict([trial.settings for trial in kept])[0]
        return [kept[index] for index in np.argsort(means) if kept[index].score < math.inf]

    def _spread(self) -> Iterator[Settings | None]:
        """A Latin hypercube over the major settings, evenly spaced along the ordered ones."""
        major = [axis for axis in self._axes if axis.major]
        count = max(3, min(10, self._total // 3))
        columns = {}
        for axis in major:
            values = (
                sorted(axis.values, key=lambda v: as_number(v) or 0) if axis.numbers else self._shuffled(axis.values)
            )
            columns[axis.name] = self._shuffled(
                [values[(2 * n + 1) * len(values) // (2 * count)] for n in range(count)]
            )
        for row in range(count):
            choice = {name: column[row] for name, column in columns.items()}
            settings = self._resolved(choice)
            # Mend a combination that cannot run by drawing one of its values again.
            for axis in self._random.choices(major, k=20) if major else ():
                if settings is None:
                    choice[axis.name] = self._draw(axis)
                    settings = self._resolved(choice)
            yield settings

    def _candidates(self, leaders: Sequence[Trial]) -> Iterator[Settings | None]:
        near = [settings for leader in leaders for settings in self._neighbours(leader.settings) if settings]
        yield from self._shuffled(near)[:_MOST_CANDIDATES]
        if self._everything is not None:
            yield from self._everything
            return
        for _ in range(_RANDOM_CANDIDATES):
            yield self._resolved({axis.name: self._draw(axis) for axis in self._axes})
            if near:
                axis = self._random.choice(self._axes)
                yield self._listed(self._space.vary(self._random.choice(near), axis.name, self._draw(axis)))

    def _fp32_candidates(self, ranked: Sequence[Trial]) -> Iterator[Settings]:
        """The best fp32 settings are always reported, so they get some trials even while a reduced dtype leads."""
        if ranked and self._space.setting("dtype") and not is_fp32(ranked[0].settings):
            origins = [ranked[0], *[trial for trial in ranked if is_fp32(trial.settings)][:2]]
            near = (settings for origin in origins for settings in self._neighbours(origin.settings))
            yield from (settings for settings in near if settings and is_fp32(settings))

    def _neighbours(self, settings: Settings) -> Iterator[Settings | None]:
        # The baseline may hold values that are not listed.
        origin = settings if self._space.changes(settings) else self._space.start
        known = self._known_neighbours(key_of(origin))
        for axis in self._axes:
            values = axis.values if len(axis.values) <= _MOST_VALUES else self._random.sample(axis.values, _MOST_VALUES)
            for value in values:
                change = axis.name, repr(value)
                if change not in known:
                    known[change] = self._listed(self._space.vary(origin, axis.name, value))
                yield known[change]

    def _listed(self, settings: Settings | None) -> Settings | None:
        """The recipe may hold values that the user has ruled out; its neighbours must not inherit them."""
        if settings is None:
            return None
        stray = {
            name: axis.values[0]
            for name, axis in self._space.axes.items()
            if settings.get(name) not in axis.values and not (name == THREADS and None in axis.values)
        }
        return self._space.try_resolve(settings | stray) if stray else settings

    def _draw(self, axis: Axis) -> Value:
        """Minor settings mostly stay as they are: most changes to them do nothing or harm."""
        return (
            self._random.choice(axis.values)
            if axis.major or self._random.random() < 0.3
            else self._space.start.get(axis.name, axis.values[0])
        )

    def _resolved(self, choice: Settings) -> Settings | None:
        return self._space.try_resolve(self._space.start | choice)

    def _shuffled(self, items: Sequence[T]) -> list[T]:
        return self._random.sample(items, len(items))

    @staticmethod
    def _distinct(candidates: Iterable[Settings | None], tried: Iterable[object] = ()) -> list[Settings]:
        excluded = set(tried)
        by_key = {key_of(settings): settings for settings in candidates if settings is not None}
        return [settings for key, settings in by_key.items() if key not in excluded]
