"""The settings of a space that can run: all of them, random ones, and those next to others."""

import itertools
import math
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

from tuner._space.space import THREADS, Axis, SettingsKey, Space, key_of
from tuner._space.values import Settings, Value, as_number

T = TypeVar("T")
# A space of up to this many combinations is listed whole, which takes a fraction of a second.
_ENUMERABLE = 2000
# Of a longer list of values, a neighbourhood takes a random part.
_MOST_VALUES = 32
# The leaders seldom change, and resolving their neighbours anew would be much of a proposal's time.
_REMEMBERED_NEIGHBOURS = 4096
# Most changes to a minor setting do nothing or harm, so a random draw makes one only this often.
_MINOR_CHANGE = 0.3
# Draws to mend a combination that cannot run.
_MENDING_DRAWS = 20


def distinct(candidates: Iterable[Settings | None], tried: Collection[SettingsKey] = ()) -> list[Settings]:
    by_key = {key_of(settings): settings for settings in candidates if settings is not None}
    return [settings for key, settings in by_key.items() if key not in tried]


class Candidates:
    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.random = space, random.Random(seed)
        self._neighbour = lru_cache(_REMEMBERED_NEIGHBOURS, typed=True)(self._find_neighbour)
        self.everything: list[Settings] | None = None
        if math.prod(len(axis.values) for axis in space.searched) <= _ENUMERABLE:
            names = [axis.name for axis in space.searched]
            rows = itertools.product(*(axis.values for axis in space.searched))
            self.everything = distinct(self.resolved(dict(zip(names, row, strict=True))) for row in rows)

    def resolved(self, choice: Settings) -> Settings | None:
        return self.space.try_resolve(self.space.start | choice)

    def untried(self, origins: Sequence[Settings], tried: Collection[SettingsKey]) -> Iterator[Settings]:
        """Those next to the earlier origins come first. None at all means that the space is used up."""
        near = (settings for origin in origins for settings in self.shuffled(list(self.neighbours(origin))))
        return (settings for settings in itertools.chain(near, self.everything or ()) if key_of(settings) not in tried)

    def neighbours(self, settings: Settings) -> Iterator[Settings]:
        # The baseline may hold values that are not listed.
        origin = tuple((settings if self.space.changes(settings) else self.space.start).items())
        for axis in self.space.searched:
            values = axis.values if len(axis.values) <= _MOST_VALUES else self.random.sample(axis.values, _MOST_VALUES)
            found = (self._neighbour(origin, axis.name, value) for value in values)
            yield from (neighbour for neighbour in found if neighbour is not None)

    def any_neighbour(self, settings: Settings) -> Settings | None:
        axis = self.random.choice(self.space.searched)
        return self.listed(self.space.vary(settings, axis.name, self._draw(axis)))

    def drawn(self) -> Settings | None:
        return self.resolved({axis.name: self._draw(axis) for axis in self.space.searched})

    def spread(self, axes: Sequence[Axis], count: int) -> Iterator[Settings | None]:
        """A Latin hypercube over these settings, evenly spaced along the ordered ones."""
        columns = {}
        for axis in axes:
            values = (
                sorted(axis.values, key=lambda v: as_number(v) or 0) if axis.numbers else self.shuffled(axis.values)
            )
            columns[axis.name] = self.shuffled([values[(2 * n + 1) * len(values) // (2 * count)] for n in range(count)])
        for row in range(count):
            choice = {name: column[row] for name, column in columns.items()}
            settings = self.resolved(choice)
            for axis in self.random.choices(axes, k=_MENDING_DRAWS):
                if settings is None:
                    choice[axis.name] = self._draw(axis)
                    settings = self.resolved(choice)
            yield settings

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return self.random.sample(items, len(items))

    def _find_neighbour(self, origin: tuple[tuple[str, Value], ...], name: str, value: Value) -> Settings | None:
        return self.listed(self.space.vary(dict(origin), name, value))

    def listed(self, settings: Settings | None) -> Settings | None:
        """The recipe may hold values that the user has ruled out; its neighbours must not inherit them."""
        if settings is None:
            return None
        choice = {
            name: settings.get(name)
            if settings.get(name) in axis.values or (name == THREADS and None in axis.values and not axis.fixed)
            else axis.values[0]
            for name, axis in self.space.axes.items()
        }
        return settings if key_of(self.space.start | choice) == key_of(settings) else self.resolved(choice)

    def _draw(self, axis: Axis) -> Value:
        changes = axis.major or self.random.random() < _MINOR_CHANGE
        return self.random.choice(axis.values) if changes else self.space.start.get(axis.name, axis.values[0])
