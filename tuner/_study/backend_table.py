"""Sums a study's trials up by backend."""

from collections.abc import Iterator, Sequence

from tuner._results.result import BackendRow, Trial
from tuner._space.catalog import CATALOG
from tuner._space.space import Space
from tuner._worker.facts import ModelSurvey


def backend_table(space: Space, trials: Sequence[Trial]) -> tuple[BackendRow, ...]:
    if "backend" not in space.axes or not space.setting("backend"):
        return ()
    if survey := trials[0].sample.survey if trials[0].sample else None:
        space = space.after(survey)
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        groups.setdefault((str(trial.settings["backend"]), str(trial.settings.get("dtype", "fp32"))), []).append(trial)
    rows = sorted((_row(*key, group) for key, group in groups.items()), key=lambda row: -(row.speedup or 0))
    return (*rows, *_untried(space, {backend for backend, _ in groups}, survey))


def _row(backend: str, dtype: str, trials: list[Trial]) -> BackendRow:
    best = max(trials, key=lambda trial: trial.speedup or 0)
    if best.sample is None:
        return BackendRow(backend, dtype, refused=best.failure.detail if best.failure else None)
    paths = [trial.sample.fast_path for trial in trials if trial.sample and trial.sample.fast_path]
    seconds = max((path.first_prepare_seconds for path in paths), default=0.0)
    return BackendRow(backend, dtype, best.speedup, best.sample.error, seconds)


def _untried(space: Space, tried: set[str], survey: ModelSurvey | None) -> Iterator[BackendRow]:
    left_out = {value for out in space.left_out if out.name == "backend" for value in out.values}
    for value in space.axes["backend"].values:
        if value not in tried | left_out:
            yield BackendRow(str(value), refused="not tried; a longer search would reach it")
    setting = CATALOG["backend"]
    for out in space.left_out:
        for value in out.values if out.name == "backend" else ():
            # Nobody should be told to install a backend that could not run this model anyway.
            unfit = setting.futile(value, space.context) or (setting.pointless(value, survey) if survey else None)
            yield BackendRow(str(value), refused=unfit or out.reason)
