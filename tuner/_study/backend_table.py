"""Sums a study's trials up by backend."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tuner._measure.interface import Measurement
from tuner._results.result import BackendRow, Pair, Trial
from tuner._space.catalog import CATALOG
from tuner._space.space import INHERITED, STREAMS, Space
from tuner._space.values import Settings
from tuner._study.sampling.first_guesses import MODEL_SWITCHES
from tuner._study.screening import as_it_ran, switches_in
from tuner._worker.facts import ModelSurvey

_OF_THE_MODEL = {"backend", "dtype", INHERITED, STREAMS, *MODEL_SWITCHES}


def backend_table(space: Space, trials: Sequence[Trial], screened: Sequence[Pair]) -> tuple[BackendRow, ...]:
    if "backend" not in space.axes or not space.setting("backend"):
        return ()
    survey = space.survey or (trials[0].sample.survey if trials[0].sample else None)
    if survey and not space.survey:
        space = space.after(survey)
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        groups.setdefault(_model_of(trial.settings), []).append(trial)
    # The baseline's backend is screened with switches on, and that figure is not the baseline's.
    others = [pair for pair in screened if _model_of(pair.settings) != _model_of(space.baseline)]
    best = {_model_of(pair.settings): pair for pair in sorted(others, key=lambda each: -each.measurement.log_ratio)}
    switches = {key: switches_in(as_it_ran(pair)) for key, pair in best.items()}
    rows = {key: _row(space, *key, group, switches.get(key)) for key, group in groups.items()}
    for key, pair in best.items():
        rows[key] = _with_screening(rows.get(key) or BackendRow(*key, switches=switches[key]), pair.measurement)
    ranked = sorted(rows.values(), key=lambda row: (-(row.screened or 0), -(row.speedup or 0)))
    return (*ranked, *_untried(space, {backend for backend, _ in rows}, survey))


def _model_of(settings: Settings) -> tuple[str, str]:
    return str(settings["backend"]), str(settings.get("dtype", "fp32"))


def _with_screening(row: BackendRow, screened: Measurement) -> BackendRow:
    if (sample := screened.sample) is None:
        return (
            row
            if row.first_prepare_seconds is not None
            else replace(row, refused=row.refused or (screened.failure.detail if screened.failure else None))
        )
    return replace(
        row,
        screened=math.exp(-screened.log_ratio),
        error=sample.error if row.error is None else row.error,
        first_prepare_seconds=row.first_prepare_seconds
        or (sample.fast_path.first_prepare_seconds if sample.fast_path else None),
    )


def _row(space: Space, backend: str, dtype: str, trials: list[Trial], switches: tuple[str, ...] | None) -> BackendRow:
    """Its speed-up is the mean of the trials that changed only the model. The best of all trials would be luck.

    Only those count that have the switches with which it was screened, or else those of its first trial.
    """
    samples = [trial.sample for trial in trials if trial.sample]
    if not samples:
        return BackendRow(backend, dtype, refused=trials[0].failure.detail if trials[0].failure else None)
    seconds = max((each.fast_path.first_prepare_seconds for each in samples if each.fast_path), default=0.0)
    error = max((each.error for each in samples if each.error is not None), default=None)
    row = BackendRow(backend, dtype, error=error, first_prepare_seconds=seconds)
    if (backend, dtype) == _model_of(space.baseline):
        return replace(row, speedup=1.0, basis="baseline")
    alone = [trial for trial in trials if space.changes(trial.settings).keys() <= _OF_THE_MODEL]
    row = replace(row, switches=switches_in((alone or trials)[0].settings) if switches is None else switches)
    own = [trial.speedup for trial in alone if trial.speedup and switches_in(trial.settings) == row.switches]
    return replace(row, speedup=statistics.geometric_mean(own), basis="measured") if own else row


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
