"""One study in Optuna's storage, with its files."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection
from optuna.trial import TrialState
from pydantic import TypeAdapter

from tuner._core.errors import InputError, TuneError, unknown
from tuner._measure.host import differences
from tuner._measure.job import Job
from tuner._results.result import Result, Trial
from tuner._space.space import Axis, Space
from tuner._space.values import Settings, as_number, render
from tuner._storage.database import Database
from tuner._storage.files import study_folder, write_atomically

FORMAT = 1
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_JOB, _TRIAL, _RESULT = TypeAdapter(Job), TypeAdapter(Trial), TypeAdapter(Result)


class Store:
    """Readable columns are user attributes, for the dashboard. Our own records are system attributes."""

    def __init__(
        self,
        storage: optuna.storages.BaseStorage,
        name: str,
        folder: Path | None,
        call: Callable[[Callable[[], Any]], Any] = lambda operation: operation(),
    ) -> None:
        self.name, self.folder, self.call = name, folder, call
        self._storage = storage
        self._ids: dict[int, int] = {}
        self.attach_log: Callable[[Store, int, Path], None] | None = None

    @classmethod
    def open(cls, database: Database, name: str) -> "Store":
        return cls(database.storage, name, study_folder(name), database.call)

    @classmethod
    def existing(cls, database: Database, name: str | None) -> "Store":
        """By default, the study that was run last."""
        storage = database.storage
        studies = database.call(storage.get_all_studies)
        used = {s.study_name: s.system_attrs.get("tune:used", 0) for s in studies if "tune_format" in s.user_attrs}
        if not used:
            raise InputError(f"there is no study in {database.shown} yet.\nStart one with: tune --target train")
        if name is not None and name not in used:
            raise unknown("study", name, used)
        store = cls.open(database, name or max(used, key=lambda study: used[study]))
        store._load()
        return store

    def begin(self, job: Job, space: Space, identity: dict[str, str], now: float) -> None:
        """Create the study, or resume it if nothing has changed."""
        self._job = job
        self._distributions = {
            name: _distribution(axis, space)
            for name, axis in space.axes.items()
            if axis.values != (space.baseline.get(name),)
        }
        direction = StudyDirection.MAXIMIZE if job.maximize else StudyDirection.MINIMIZE
        create = partial(optuna.create_study, storage=self._storage, study_name=self.name, direction=direction)
        self.call(partial(create, load_if_exists=True))
        self._load()
        stored = self._system_attrs().get("tune:identity")
        if stored != identity and self.call(lambda: self._storage.get_n_trials(self._id)):
            if self.trials() or stored is None:
                changes = differences(stored, identity, "then", "now") if stored else ["it was not made by tune"]
                advice = "Results are never mixed. Restore these to resume it, or start another with --study NAME."
                raise InputError("\n".join([f"study {self.name} cannot be resumed:", *changes, advice]))
            # Its baseline never ran, so there is nothing to keep, and the user has just mended the command.
            self.call(lambda: self._storage.delete_study(self._id))
            self.call(create)
            self._load()
        self.call(lambda: self.study.set_user_attr("tune_format", FORMAT))
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            self.call(lambda: self.study.set_metric_names([job.unit]))
        self._set("tune:identity", identity)
        self._set("tune:job", _JOB.dump_python(replace(job, source=None), mode="json"))
        self._set("tune:used", now)
        self.clear_running()

    def clear_running(self) -> None:
        """Trials that an interruption left behind count for nothing, and their settings may be tried again."""
        for trial in self.call(lambda: self._storage.get_all_trials(self._id, False, (TrialState.RUNNING,))):
            self.abandon_trial(trial.number)

    def abandon_trial(self, number: int) -> None:
        trial_id = self.call(lambda: self._storage.get_trial_id_from_study_id_trial_number(self._id, number))
        self.call(lambda: self._storage.set_trial_user_attr(trial_id, "failure", "interrupted"))
        self.call(lambda: self._storage.set_trial_state_values(trial_id, TrialState.FAIL))

    def trials(self) -> list[Trial]:
        stored = self.call(lambda: self._storage.get_all_trials(self._id, deepcopy=False))
        finished = (trial for trial in stored if trial.state.is_finished() and "tune:trial" in trial.system_attrs)
        return [_TRIAL.validate_python(trial.system_attrs["tune:trial"]) for trial in finished]

    def start_trial(self, settings: Settings) -> int:
        params = {name: _param(settings, name, shape) for name, shape in self._distributions.items()}
        params = {name: value for name, value in params.items() if value is not None}
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params=params,
            distributions={name: self._distributions[name] for name in params},
            user_attrs={"settings": settings},
        )
        trial_id = self.call(lambda: self._storage.create_new_trial(self._id, template))
        number: int = self.call(lambda: self._storage.get_trial_number_from_id(trial_id))
        self._ids[number] = trial_id
        return number

    def finish_trial(self, trial: Trial, first: Trial, log: str) -> None:
        """The value is the trial's ratio to the baseline beside it, times the baseline's cost in the first trial."""
        trial_id, values = self._ids.pop(trial.number), None
        if trial.log_ratio is not None and first.baseline_cost:
            values = [self._job.in_unit(first.baseline_cost * math.exp(trial.log_ratio))]
        for name, value in columns(trial, self._job).items():
            self.call(partial(self._storage.set_trial_user_attr, trial_id, name, value))
        self.call(
            partial(self._storage.set_trial_system_attr, trial_id, "tune:trial", _TRIAL.dump_python(trial, mode="json"))
        )
        log = f"{log}\ntune: {trial.failure.detail}\n" if trial.failure else log
        try:
            self.write_log(str(trial.number), log)
            if log and self.folder and self.attach_log:
                self.call(partial(self.attach_log, self, trial_id, self.folder / "logs" / f"{trial.number}.log"))
        finally:
            self.call(partial(self._storage.set_trial_state_values, trial_id, _STATES[trial.state], values))

    def write_log(self, name: str, text: str) -> None:
        if self.folder:
            write_atomically(self.folder / "logs" / f"{name}.log", text)

    def job(self) -> Job:
        return _JOB.validate_python(self._system_attrs()["tune:job"])

    def result(self) -> Result | None:
        stored = self._system_attrs().get("tune:result")
        return None if stored is None else _RESULT.validate_python(stored)

    def finished_result(self) -> Result:
        if result := self.result():
            return result
        raise TuneError(f"study {self.name} has no confirmed result yet.\nRun its command again to finish it.")

    def save_result(self, result: Result) -> None:
        self._set(
            "tune:result", _RESULT.dump_python(replace(result, job=replace(result.job, source=None)), mode="json")
        )

    def _load(self) -> None:
        self.study: optuna.Study = self.call(lambda: optuna.load_study(study_name=self.name, storage=self._storage))
        self._id: int = self.call(lambda: self._storage.get_study_id_from_name(self.name))
        version = self.call(lambda: self.study.user_attrs).get("tune_format", FORMAT)
        if not isinstance(version, int) or version > FORMAT:
            raise InputError(
                f"study {self.name} has format {version}, and this tune reads up to {FORMAT}.\nUpgrade tune."
            )

    def _system_attrs(self) -> dict[str, Any]:
        return dict(self.call(lambda: self._storage.get_study_system_attrs(self._id)))

    def _set(self, key: str, value: Any) -> None:
        self.call(lambda: self._storage.set_study_system_attr(self._id, key, value))


def columns(trial: Trial, job: Job) -> dict[str, Any]:
    if trial.failure or trial.sample is None:
        return {"failure": trial.failure and f"{trial.failure.cause}: {trial.failure.detail}"}
    sample = trial.sample
    figures = {
        "speedup": trial.speedup,
        "raw_time": job.in_unit(sample.cost),
        "throughput": sample.throughput,
        "p99_ms": sample.p99 and sample.p99 * 1000,
        "memory_mb": sample.memory / 2**20,
    }
    rounded = {name: float(f"{value:.4g}") for name, value in figures.items() if value is not None}
    return rounded | {"within_limits": trial.within_limits, "applied": sample.applied}


def _distribution(axis: Axis, space: Space) -> BaseDistribution:
    """Counts are ordered. Choices are sorted, since Optuna refuses a resumed study whose choices have moved."""
    values = [*axis.values, space.baseline.get(axis.name)]
    numbers = [number for number in map(as_number, values) if number is not None]
    if axis.name == "threads_per_instance":
        return IntDistribution(1, len(space.context.hardware.cpus))
    if axis.numbers and len(numbers) == len(values):
        whole = all(number.is_integer() for number in numbers)
        return (
            IntDistribution(int(min(numbers)), int(max(numbers)))
            if whole
            else FloatDistribution(min(numbers), max(numbers))
        )
    setting = space.setting(axis.name)
    implied = [setting.default] if setting else []
    return CategoricalDistribution(sorted({*map(render, values + implied), *["true"] * (axis.name == "pinned")}))


def _param(settings: Settings, name: str, shape: BaseDistribution) -> Any:
    if isinstance(shape, CategoricalDistribution):
        return text if (text := render(settings.get(name))) in shape.choices else None
    number = as_number(settings.get(name))
    if number is None or not shape._contains(number):
        return None
    return int(number) if isinstance(shape, IntDistribution) else number
