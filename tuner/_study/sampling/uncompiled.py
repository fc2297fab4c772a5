"""A compiled model is slow to start, so layouts and the host's settings are searched without it."""

from collections.abc import Callable, Sequence

from tuner._results.result import is_fp32
from tuner._space.catalog.model import backend_in
from tuner._space.values import Settings, Value
from tuner._study.sampling.candidates import Candidates
from tuner._study.sampling.history import History, Observation


class Uncompiled:
    def __init__(self, candidates: Candidates, history: History, is_slow: Callable[[Settings], bool]) -> None:
        self._candidates, self._space, self._is_slow = candidates, candidates.space, is_slow
        self._compiled = {self._work_of(each) for each in history.settings if backend_in(each).compiles}

    def in_place_of(self, settings: Settings | None) -> Settings | None:
        """The same with `eager`, once this work has been compiled, unless `eager` is too far behind to tell much."""
        if settings is None or not backend_in(settings).compiles or self._work_of(settings) not in self._compiled:
            return settings
        plain = self._changed(settings, "backend", "eager")
        if plain and "channels_last" in self._space.axes:
            # Compiling would have chosen this format.
            plain = self._changed(plain, "channels_last", True)
        return settings if plain is None or self._is_slow(plain) else plain

    def best_with_compiling(self, ranked: Sequence[Observation]) -> Settings | None:
        """Until a compiled model is known to lose, it gets the best settings that were found without it."""
        others = [each.settings for each in ranked if not backend_in(each.settings).compiles]
        compiled = [each.settings for each in ranked if backend_in(each.settings).compiles]
        if not (others and compiled) or self._is_slow(compiled[0]):
            return None
        return self._changed(others[0], "backend", compiled[0]["backend"])

    def _changed(self, settings: Settings, name: str, value: Value) -> Settings | None:
        return self._candidates.listed(self._space.vary(settings, name, value))

    def _work_of(self, settings: Settings) -> tuple[object, ...]:
        return is_fp32(settings), settings.get("batch_size")
