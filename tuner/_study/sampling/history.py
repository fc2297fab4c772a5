"""What a sampler knows of a study: the trials in Optuna's storage, and nothing else."""

import math
from dataclasses import dataclass

import optuna
from optuna.study import StudyDirection

from tuner._core.failures import Cause
from tuner._space.catalog.model import model_of
from tuner._space.space import SettingsKey, key_of
from tuner._space.values import Settings
from tuner._storage.store import INTERRUPTED

_REFUSALS = (f"{Cause.ACCURACY}:", f"{Cause.MISMATCH}: asked for backend=")


@dataclass(frozen=True)
class Observation:
    number: int
    settings: Settings
    # The logarithm of the cost; infinite for a failure or a broken limit.
    score: float
    # Its backend or dtype failed in a way that no other setting would mend.
    is_refused: bool = False


@dataclass(frozen=True)
class History:
    finished: list[Observation]
    running: list[Settings]

    @classmethod
    def of(cls, study: optuna.Study) -> "History":
        history, sign = cls([], []), -1 if study.direction == StudyDirection.MAXIMIZE else 1
        for trial in study.get_trials(deepcopy=False):
            attrs = trial.user_attrs
            if "settings" not in attrs or attrs.get("failure") == INTERRUPTED:
                continue
            if trial.state.is_finished():
                score = sign * math.log(trial.value) if trial.value and attrs.get("within_limits") else math.inf
                # Other DataLoader workers can fail the gate too.
                is_refused = str(attrs.get("failure")).startswith(_REFUSALS) and "workers" not in attrs["failure"]
                history.finished.append(Observation(trial.number, attrs["settings"], score, is_refused))
            else:
                history.running.append(attrs["settings"])
        return history

    @property
    def settings(self) -> list[Settings]:
        return [*(observation.settings for observation in self.finished), *self.running]

    @property
    def refused_models(self) -> set[tuple[object, ...]]:
        """Each backend and dtype that has run only to be refused."""
        ran = {model_of(each.settings) for each in self.finished if not each.is_refused}
        return {model_of(each.settings) for each in self.finished} - ran

    @property
    def tried(self) -> set[SettingsKey]:
        return set(map(key_of, self.settings))
