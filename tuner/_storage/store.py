"""One study in Optuna's storage, with its files."""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import optuna
from optuna.artifacts import get_all_artifact_meta
from optuna.distributions import BaseDistribution
from optuna.study import StudyDirection
from optuna.trial import TrialState
from pydantic import TypeAdapter

from tuner._core.errors import UPGRADE, InputError, TuneError, unknown
from tuner._core.secrets import masked_typed, without_secrets
from tuner._host.host import differences
from tuner._measure.interface import Watch
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of
from tuner._results.columns import columns
from tuner._results.result import Pair, Result, Trial
from tuner._runtime.base.sysfs import read
from tuner._space.values import Settings
from tuner._storage.database import Database
from tuner._storage.earlier_secrets import EarlierSecrets
from tuner._storage.files import ARTIFACTS, keep_to_owner, refuse_database_as_name, study_folder, write_atomically
from tuner._storage.filing import FILED_AS, claim_of, filed_names
from tuner._storage.identity import MASKED_VALUES
from tuner._storage.migrations import FORMAT, records_of, upgraded

T = TypeVar("T")
# The `failure` of a trial that was cut off, which says nothing about its settings.
INTERRUPTED = "interrupted"
_POINTER = "READ THE NOTE TAB FIRST"
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_JOB = TypeAdapter(Job)
_TRIAL = TypeAdapter(Trial)
_PAIRS = TypeAdapter(list[Pair])
_WATCH = TypeAdapter(Watch)
_RESULT = TypeAdapter(Result)


class Store:
    """A study's records are user attributes, since the dashboard's Rename copies only those and the trials."""

    def __init__(
        self,
        storage: optuna.storages.BaseStorage,
        name: str,
        folder: Path | None,
        call: Callable[[Callable[[], Any]], Any] = lambda operation: operation(),
        filed_as: str | None = None,
    ) -> None:
        self.name, self.folder, self.call, self.filed_as = name, folder, call, filed_as or name
        self._storage = storage
        self.attach_log: Callable[[optuna.Trial, Path], None] | None = None

    @classmethod
    def open(cls, database: Database, name: str) -> "Store":
        studies = _our_studies(database)
        filed_as = filed_names(studies | {name: studies.get(name, {})})[name]
        return cls(database.storage, name, study_folder(filed_as), database.call, filed_as)

    @classmethod
    def in_folder(cls, database: Database, folder: Path) -> "Store | None":
        """The study whose files are in a folder of that name, whatever the study is called now."""
        filed = filed_names(_our_studies(database))
        names = [name for name, filed_as in filed.items() if study_folder(filed_as).name == folder.name]
        return cls.existing(database, names[0]) if names else None

    @classmethod
    def existing(cls, database: Database, name: str | None) -> "Store":
        """By default, the study that was run last."""
        used = {name: records.get("tune:used", 0) for name, records in _our_studies(database).items()}
        if name is not None and name not in used:
            refuse_database_as_name(name)
        if not used:
            raise InputError(f"there is no study in {database.shown} yet.\nStart one with: tune --target train")
        if name is not None and name not in used:
            raise unknown("study", name, used)
        store = cls.open(database, name or max(used, key=lambda study: used[study]))
        store._load()
        return store

    @classmethod
    def migrate_all(cls, database: Database) -> None:
        for name, records in _our_studies(database).items():
            if records["tune_format"] == 1:
                cls.existing(database, name)._migrate()

    @classmethod
    def remove_all_secrets(cls, database: Database) -> None:
        for name, records in _our_studies(database).items():
            is_readable = isinstance(records["tune_format"], int) and records["tune_format"] <= FORMAT
            if is_readable and database.call(partial(EarlierSecrets, records.get("tune:job"))).values:
                cls.existing(database, name)._remove_secrets()

    @staticmethod
    def folders_of_all(database: Database) -> list[Path]:
        """Where the studies were run from."""
        jobs = (records.get("tune:job") for records in _our_studies(database).values())
        return [Path(job["folder"]) for job in jobs if job]

    def identity(self) -> dict[str, str] | None:
        """What the study was begun with, if it exists."""
        try:
            self._load()
        except KeyError:
            return None
        identity: dict[str, str] | None = self._secrets.masked(self._records().get("tune:identity"))
        return identity

    def named(self) -> list[str]:
        """The settings of its space that the user listed. Call it after `identity`."""
        return list(self._records().get("tune:named", ()))

    def begin(self, job: Job, identity: dict[str, str], now: float, named: Sequence[str] = ()) -> None:
        """Create the study, or resume it if nothing has changed."""
        self._objective = scenario_of(job).objective
        direction = StudyDirection.MAXIMIZE if self._objective.maximize else StudyDirection.MINIMIZE
        create = partial(optuna.create_study, storage=self._storage, study_name=self.name, direction=direction)
        self.call(partial(create, load_if_exists=True))
        self._load()
        stored = self._secrets.masked(self._records().get("tune:identity"))
        # An earlier tune knew fewer kinds of source file, and masked nothing.
        later = {key: text for key, text in identity.items() if key.startswith(("contents of ", MASKED_VALUES))}
        stored = stored and later | stored
        has_started = any(trial.state != TrialState.WAITING for trial in self._frozen_trials())
        if stored != identity and (self.trials() or (stored is None and has_started)):
            changes = differences(stored, identity, "then", "now") if stored else ["it holds no record of its work"]
            advice = "Results are never mixed. Restore these to resume it, or start another with --study NAME."
            raise InputError("\n".join([f"study {self.name} cannot be resumed:", *changes, advice]))
        if (stored != identity and has_started) or self.study.directions != [direction]:
            # Its baseline never ran, so there is nothing to keep but what the user has enqueued.
            waiting = self._frozen_trials(TrialState.WAITING)
            self.call(lambda: self._storage.delete_study(self._id))
            self.call(lambda: create().add_trials(waiting))
            self._load()
        # First, since the dashboard lists attributes in the order in which they were set.
        self.point_to_the_note("The result appears there when the study ends.", replaces=False)
        self._migrate()
        if stored and stored != identity:
            # Other work was watched and screened.
            self._set("tune:watch", None)
            self.save_pairs([])
        self._remove_secrets()
        if self.folder:
            keep_to_owner(self.folder / "logs")
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            self.call(lambda: self.study.set_metric_names([self._objective.unit]))
        self._set(FILED_AS, self.filed_as)
        self._set("tune:identity", identity)
        self._set("tune:job", _JOB.dump_python(job.for_storing(), mode="json"))
        self._set("tune:named", list(named))
        self._set("tune:used", now)
        self.clear_running()

    def clear_running(self) -> None:
        for trial in self._frozen_trials(TrialState.RUNNING):
            self.interrupt_trial(trial.number)

    def interrupt_trial(self, number: int) -> None:
        """It counts for nothing, and its settings may be tried again. One that the user enqueued will be."""
        self.discard_trial(number, INTERRUPTED)
        if (wanted := self.enqueued_params(number)) is not None:
            self.call(partial(self.study.enqueue_trial, wanted))

    def discard_trial(self, number: int, reason: str) -> None:
        trial_id = self._trial_id(number)
        self.call(lambda: self._storage.set_trial_user_attr(trial_id, "failure", reason))
        self.call(lambda: self._storage.set_trial_state_values(trial_id, TrialState.FAIL))

    def trials(self) -> list[Trial]:
        """The baseline comes first, even if the user enqueued trials before it."""
        finished = (
            t
            for t in self._frozen_trials()
            if t.state.is_finished() and "tune:trial" in t.system_attrs and t.user_attrs.get("failure") != INTERRUPTED
        )
        trials = [self._read(_TRIAL, trial.system_attrs["tune:trial"]) for trial in finished]
        return sorted(trials, key=lambda trial: not trial.is_baseline)

    def has_enqueued(self) -> bool:
        return bool(self._frozen_trials(TrialState.WAITING))

    def enqueued_params(self, number: int) -> dict[str, Any] | None:
        """What `study.enqueue_trial` was given for this trial, if it came from there."""
        trial_id = self._trial_id(number)
        wanted: dict[str, Any] | None = self.call(lambda: self._storage.get_trial_system_attrs(trial_id)).get(
            "fixed_params"
        )
        return wanted

    def ask(self) -> optuna.Trial:
        trial: optuna.Trial = self.call(self.study.ask)
        return trial

    def add_trial(self) -> optuna.Trial:
        """A running trial that goes before the enqueued ones."""
        trial_id = self.call(lambda: self._storage.create_new_trial(self._id))
        trial: optuna.Trial = self.call(lambda: optuna.Trial(self.study, trial_id))
        return trial

    def describe_trial(
        self, trial: optuna.Trial, settings: Settings, params: dict[str, tuple[Any, BaseDistribution]]
    ) -> None:
        """Add the parameters that were not drawn: fixed, implied and enqueued ones."""
        trial_id, drawn = self._trial_id(trial.number), trial.params
        for name, (value, shape) in params.items():
            if name not in drawn:
                self.call(partial(self._storage.set_trial_param, trial_id, name, shape.to_internal_repr(value), shape))
        self.call(lambda: trial.set_user_attr("settings", settings))

    def tell(self, asked: optuna.Trial, trial: Trial, first: Trial, log: str) -> None:
        """The value is the trial's ratio to the baseline beside it, times the baseline's cost in the first trial."""
        value = None
        if trial.log_ratio is not None and first.baseline_cost:
            value = self._objective.in_unit(first.baseline_cost * math.exp(trial.log_ratio))
        for name, figure in columns(trial, self._objective).items():
            self.call(partial(asked.set_user_attr, name, figure))
        if not trial.within_limits:
            self.call(lambda: asked.set_constraint("limits", 1.0))
        if value is not None and trial.state == "pruned":
            # Optuna takes a pruned trial's value from its last report.
            self.call(partial(asked.report, value, 0))
            value = None
        record = _TRIAL.dump_python(trial, mode="json")
        self.call(partial(self._storage.set_trial_system_attr, self._trial_id(trial.number), "tune:trial", record))
        log = f"{log}\ntune: {trial.failure.detail}\n" if trial.failure else log
        try:
            self.write_log(str(trial.number), log)
            if log and self.folder and self.attach_log:
                self.call(partial(self.attach_log, asked, self.folder / "logs" / f"{trial.number}.log"))
        finally:
            self.call(partial(self.study.tell, trial.number, value, _STATES[trial.state], skip_if_finished=True))

    def log_of(self, number: int) -> tuple[Path, str]:
        """Its path and its text: where the study was run, or else here. A copy of a study has its original's logs."""
        names = self.filed_as, claim_of(self._records()) or self.filed_as
        here = [study_folder(name) / "logs" / f"{number}.log" for name in names]
        there = [self.job().folder / path for path in here]
        path = next((path for path in (*there, *here) if path.exists()), there[0])
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path, without_secrets(
            read(path), self._secrets.values
        )

    def point_to_the_note(self, verdict: str, *, replaces: bool = True) -> None:
        """The dashboard's first page lists these attributes, under charts that can contradict the result."""
        if replaces or _POINTER not in self._records():
            self._set(_POINTER, f"{verdict} This page's best trial and importances are unconfirmed.")

    def write_log(self, name: str, text: str) -> None:
        if self.folder:
            write_atomically(self.folder / "logs" / f"{name}.log", text, private=True)
            keep_to_owner(self.folder / "logs")

    def job(self) -> Job:
        if "tune:job" not in (records := self._records()):
            raise TuneError(f"study {self.name} lost its records when it was renamed under an earlier tune.")
        return self._read(_JOB, records["tune:job"])

    def watch(self) -> Watch | None:
        stored = self._records().get("tune:watch")
        return None if stored is None else self._read(_WATCH, stored)

    def save_watch(self, watch: Watch) -> None:
        self._set("tune:watch", _WATCH.dump_python(watch, mode="json"))

    def pairs(self) -> list[Pair]:
        return self._read(_PAIRS, self._records().get("tune:pairs", []))

    def save_pairs(self, pairs: list[Pair]) -> None:
        self._set("tune:pairs", _PAIRS.dump_python(pairs, mode="json"))

    def result(self) -> Result | None:
        stored, typed = self._records().get("tune:result"), self.typed()
        if stored is None:
            return None
        # After a Rename, the earlier command line would begin a new study.
        typed = typed if stored["study"] == self.name else ()
        return replace(self._read(_RESULT, stored), study=self.name, filed_as=self.filed_as, typed=typed)

    def typed(self) -> tuple[str, ...]:
        """The arguments that `tune` was last given for it, with their secrets masked."""
        return tuple(masked_typed(self._records().get("tune:typed", ())))

    def save_typed(self, typed: Sequence[str]) -> None:
        self._set("tune:typed", list(typed))

    def finished_result(self) -> Result:
        if result := self.result():
            return result
        self.job()
        raise TuneError(f"study {self.name} has no confirmed result yet.\nRun its command again to finish it.")

    def save_result(self, result: Result) -> None:
        self._set("tune:result", _RESULT.dump_python(replace(result, job=result.job.for_storing()), mode="json"))

    def _read(self, adapter: TypeAdapter[T], record: Any) -> T:
        value: T = self.call(lambda: adapter.validate_python(self._secrets.masked(upgraded(record))))
        return value

    def _load(self) -> None:
        self.study: optuna.Study = self.call(lambda: optuna.load_study(study_name=self.name, storage=self._storage))
        self._id: int = self.call(lambda: self._storage.get_study_id_from_name(self.name))
        version = self._records().get("tune_format", FORMAT)
        if not isinstance(version, int) or version > FORMAT:
            raise InputError(f"study {self.name} has format {version}, and this tune reads up to {FORMAT}.\n{UPGRADE}")
        self._secrets: EarlierSecrets = self.call(lambda: EarlierSecrets(self._records().get("tune:job")))

    def _remove_secrets(self) -> None:
        """From the files first, since the stored command is all that tells what the secrets are."""
        if not self._secrets.values or not isinstance(storage := self._storage, optuna.storages.RDBStorage):
            return
        owners: list[Any] = [self.study, *self._frozen_trials()]
        artifacts = self.call(
            lambda: [meta for each in owners for meta in get_all_artifact_meta(each, storage=storage)]
        )
        # An earlier release wrote a renamed study's files again, under its new name.
        for root, name in itertools.product((Path(), Path(self.job().folder)), {self.filed_as, self.name}):
            folder = root / study_folder(name)
            files = [*folder.glob("logs/*.log"), *(folder / name for name in ("best.env", "launch.sh", "report.html"))]
            self._secrets.remove_from_files([*files, *(root / ARTIFACTS / each.artifact_id for each in artifacts)])
        self.call(lambda: self._secrets.remove_from_note(self.study))
        self.call(lambda: self._secrets.remove_from_database(storage.engine, self._id))

    def _migrate(self) -> None:
        present = self.call(lambda: self.study.user_attrs)
        for key, value in self._records().items():
            if present.get(key) != value:
                self._set(key, value)
        self._set("tune_format", FORMAT)

    def _frozen_trials(self, *states: TrialState) -> list[optuna.trial.FrozenTrial]:
        return list(self.call(lambda: self.study.get_trials(deepcopy=False, states=states or None)))

    def _trial_id(self, number: int) -> int:
        return int(self.call(lambda: self._storage.get_trial_id_from_study_id_trial_number(self._id, number)))

    def _records(self) -> dict[str, Any]:
        user_attrs = self.call(lambda: self._storage.get_study_user_attrs(self._id))
        if user_attrs.get("tune_format") == FORMAT:
            return dict(user_attrs)
        return records_of(user_attrs, self.call(lambda: self._storage.get_study_system_attrs(self._id)))

    def _set(self, key: str, value: Any) -> None:
        self.call(lambda: self._storage.set_study_user_attr(self._id, key, value))


def _our_studies(database: Database) -> dict[str, dict[str, Any]]:
    studies = database.call(database.storage.get_all_studies)
    return {s.study_name: records_of(s.user_attrs, s.system_attrs) for s in studies if "tune_format" in s.user_attrs}
