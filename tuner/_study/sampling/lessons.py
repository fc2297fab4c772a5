"""Keeps trials from teaching one thing twice. It finds the settings without effect, and the values without a trial."""

import math
from collections import Counter
from collections.abc import Sequence

from tuner._results.result import Trial
from tuner._space.catalog.model import backend_in
from tuner._space.futile import is_futile
from tuner._space.space import INSTANCES, SettingsKey, Space, key_of
from tuner._space.values import Settings, Value
from tuner._study.sampling.history import History, Observation
from tuner._study.thresholds import CLEAR_LEAD

# People ask about these by name, so a study that has room tries every value.
_ASKED_ABOUT = (INSTANCES, "instances", "openmp", "isa", "dtype", "backend", "allocator")
# A minor setting is idle once so many trials of its own have come to nothing, for each doubling of the cores.
# With many threads, binding and waiting can give a few percent that a few trials do not show.
_CHANCES = 2


def idle_settings(space: Space, trials: Sequence[Observation | Trial]) -> set[str]:
    """A trial is a minor setting's own if it changes that, and nothing major, from the nearest earlier trial."""
    ran = sorted((each for each in trials if each.score < math.inf), key=lambda each: each.number)
    chances, gaining = Counter[str](), set[str]()
    for index, trial in enumerate(ran):
        alike = [each for each in ran[:index] if space.are_alike(each.settings, trial.settings)]
        if not alike:
            continue
        nearest = min(alike, key=lambda each: len(key_of(each.settings) ^ key_of(trial.settings)))
        changed = {name for name, _ in key_of(nearest.settings) ^ key_of(trial.settings)}
        chances.update(changed)
        # What helps settings that stay far behind says nothing about the leaders.
        is_among_leaders = trial.score < min(each.score for each in ran[:index]) + CLEAR_LEAD
        if is_among_leaders and trial.score < min(each.score for each in alike) - CLEAR_LEAD:
            gaining |= changed
    enough = _CHANCES * max(1.0, math.log2(len(space.context.hardware.cores)))
    return {name for name, count in chances.items() if count >= enough} - gaining


def lesson_of(space: Space, settings: Settings, idle: set[str]) -> tuple[SettingsKey, float]:
    """Trials that are equal in this teach the same. A thread count is idle only where it spells out the default."""
    return key_of({name: value for name, value in settings.items() if name not in idle}), space.cores(settings)


def untried_values(space: Space, history: History) -> list[tuple[str, Value]]:
    """Screening has tried a backend that compiles, and a trial of it would take minutes."""
    found = []
    for axis in (each for each in space.searched if each.name in _ASKED_ABOUT and space.setting(each.name)):
        tried = {settings.get(axis.name) for settings in history.settings}
        values = (value for value in axis.values if value not in tried and value not in axis.ruled_out)
        found += [(axis.name, value) for value in values if not backend_in({axis.name: value}).compiles]
    return found


def with_value(space: Space, leaders: Sequence[Settings], name: str, value: Value) -> Settings | None:
    """The best of the leaders with which the value may be of use, with it. The start stands in where there is none."""
    varied = [space.vary(each, name, value) for each in (*leaders, space.start)]
    holding = [each for each in varied if each and each.get(name) == value]
    return next((each for each in holding if not is_futile(space, each)), holding[-1] if holding else None)
