"""The settings that lie one change away from others, and how many changes they hold."""

from collections.abc import Iterator, Sequence

from tuner._results.result import Trial
from tuner._space.catalog.model import backend_in
from tuner._space.space import INHERITED, THREADS, SettingsKey, Space, key_of
from tuner._space.values import Settings, as_number

THREAD_COUNTS = (THREADS, "OMP_NUM_THREADS")
_ONEDNN = ("isa", "onednn_cache", "onednn_fpmath", "ONEDNN_MAX_CPU_ISA")


class Variants:
    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self._space = space
        samples = [each.sample for each in trials if each.sample]
        self._baseline_threads = samples[0].applied.get("threads") if samples else None
        seen = [each.reaches_onednn for each in samples if each.reaches_onednn is not None]
        self._misses_onednn = bool(seen) and not any(seen)
        self._put_backs: dict[SettingsKey, dict[str, Settings]] = {}
        self._counts: dict[SettingsKey, int] = {}

    def may_put_back(self, name: str) -> bool:
        axis, original = self._space.axes[name], self._space.baseline.get(name)
        return not axis.fixed and (original is None or original in axis.values or axis.kind == "env")

    def put_backs(self, settings: Settings) -> dict[str, Settings]:
        """For each changed setting that can go, the settings without it and without those that depend on it."""
        if (key := key_of(settings)) not in self._put_backs:
            space, found = self._space, {}
            for name in filter(self.may_put_back, [each for each in space.changes(settings) if each in space.axes]):
                simpler = space.vary(settings, name, space.baseline.get(name))
                is_back = simpler and (name == THREADS or simpler.get(name) == space.baseline.get(name))
                if simpler and is_back and simpler != settings:
                    found[name] = simpler
            self._put_backs[key] = found
        return self._put_backs[key]

    def swaps(self, settings: Settings, leaders: Sequence[Settings]) -> Iterator[Settings]:
        """The settings with one value of a leader's, and with those that this value needs."""
        for leader in leaders:
            put_backs = self.put_backs(leader)
            for name in (name for name in put_backs if leader.get(name) != settings.get(name)):
                carriers = {
                    other: leader[other]
                    for other, rest in put_backs.items()
                    if other in leader and rest.get(name) != leader.get(name)
                }
                swapped = self._space.vary(settings, name, leader.get(name))
                if swapped is None or swapped.get(name) != leader.get(name):
                    swapped = self._space.try_resolve(settings | carriers)
                if swapped:
                    yield swapped

    def on_torch_alone(self, settings: Settings) -> list[Settings]:
        """In place of a backend that must be installed, each that need not be, with the switches that usually pay."""
        space = self._space
        if not (backend_in(settings).is_extra and "backend" in space.axes):
            return []
        own = (each for each, _ in space.screened if not backend_in(each).is_extra)
        found = (space.try_resolve(settings | space.changes(each) | {"backend": each["backend"]}) for each in own)
        return [each for each in found if each and each.get("dtype") == settings.get("dtype")]

    def changes_in(self, settings: Settings) -> int:
        """A setting and those that it needs or brings count as one, and a lower thread count is free."""
        if (key := key_of(settings)) not in self._counts:
            space, changed = self._space, self._space.changes(settings).keys()
            gone = {name: changed - space.changes(rest).keys() for name, rest in self.put_backs(settings).items()}
            if space.cores(settings) < space.cores(space.baseline):
                gone = {name: names for name, names in gone.items() if name not in THREAD_COUNTS}
            self._counts[key] = sum(not (names - {name}) & gone.keys() for name, names in gone.items())
        return self._counts[key]

    def without_the_idle(self, settings: Settings) -> Settings:
        """Without what the processes were seen not to notice, so that no noise can make it stay."""
        for name in self.put_backs(settings):
            rest = self.put_backs(settings).get(name)
            if rest and self._space.changes(rest) and self._changes_nothing(settings, name):
                settings = rest
        return settings

    def fewer_threads(self, settings: Settings, name: str) -> list[Settings]:
        """The fewest first."""
        axis, current = self._space.axes.get(name), as_number(settings.get(name))
        # An opaque command may not read the count at all, so one is added only where a process has stated its own.
        may_add = name == THREADS and self._baseline_threads is not None
        if axis is None or (current is None and not may_add):
            return []
        top = current or len(self._space.context.hardware.cores)
        fewer = sorted(
            (each for each in axis.values if (as_number(each) or top) < top), key=lambda n: as_number(n) or 0
        )
        return list(filter(None, (self._space.vary(settings, name, each) for each in fewer)))

    def _changes_nothing(self, settings: Settings, name: str) -> bool:
        if name != THREADS:
            return name in _ONEDNN and self._misses_onednn
        # Other libraries read the count too, and without it take one thread for each CPU.
        cpus = len(self._space.context.hardware.cpus)
        is_default = self._baseline_threads == str(cpus) and settings[THREADS] == cpus
        return is_default and not settings.get("pinned") and INHERITED not in settings
