"""The settings that won earlier studies on this kind of host. They are hints, so losing them does no harm."""

import contextlib
import hashlib
import json
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tuner._core.errors import TuneError
from tuner._results.result import Result, Trial
from tuner._runtime.base.folders import cache_folder
from tuner._space.space import Space
from tuner._space.values import Settings
from tuner._storage.files import write_atomically

# Each costs a trial.
_MOST_TRIED = 2
_SETTINGS: TypeAdapter[Settings] = TypeAdapter(Settings)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


class Winners:
    """A file for each workload, in a folder for each kind of host and of model."""

    def __init__(self, space: Space, baseline: Trial) -> None:
        sample, self._space = baseline.sample, space
        model = sample and (sample.training, sample.survey and sample.survey.has_convolutions)
        self._folder = Path(cache_folder(), "winners", _digest(space.context.hardware.identity(), model))

    def add(self, result: Result) -> None:
        changes = {
            name: value for name, value in self._space.changes(result.plan.settings).items() if self._takes(name)
        }
        if changes and result.verdict == "faster" and not result.host_busy:
            with contextlib.suppress(TuneError, OSError):
                write_atomically(self._folder / f"{_digest(result.scenario.describe())}.json", json.dumps(changes))

    def in_this_space(self) -> list[Settings]:
        """The latest first, without the values that this study does not list."""
        found: list[Settings] = []
        with contextlib.suppress(OSError, ValidationError):
            for file in sorted(self._folder.glob("*.json"), key=lambda file: -file.stat().st_mtime):
                changes = _SETTINGS.validate_json(file.read_bytes()).items()
                listed = {name: v for name, v in changes if self._takes(name) and v in self._space.axes[name].values}
                settings = self._space.try_resolve(self._space.start | listed)
                found += [settings] if listed and settings and settings not in found else []
        return found[:_MOST_TRIED]

    def _takes(self, name: str) -> bool:
        """The user's own variables and arguments mean something else in another study, and may be private."""
        return any(axis.name == name and axis.kind == "settings" for axis in self._space.searched)
