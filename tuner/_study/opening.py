"""What comes before the first trial: one watched run of the baseline, and screening on a sample of its calls."""

import math
from collections.abc import Sequence

from tuner._results.result import Result, Trial
from tuner._space.space import Space
from tuner._study.experiment import Experiment
from tuner._study.forecast import forecast
from tuner._study.ledger import Ledger
from tuner._study.screening import SHARE, SLOW_TO_PREPARE, Ranking, can_be_screened, screen
from tuner._study.thresholds import usual_seconds

# A program is watched for this long after its first step, or for this share of the study's time.
_WATCH_SECONDS = 45.0
_WATCH_SHARE = 0.15
# A study with this much more time than the usual also tries compiling.
_LONGER_SECONDS = 300.0
# With --trials and no --timeout, compiling may take this share of the time that those are expected to take.
_COMPILING_SHARE = 0.1
_NAMED = 4
_NO_SAMPLE = (
    "Nothing is screened, since the process that runs the model had ended or stopped calling it. "
    "Each backend gets a trial instead, which takes longer."
)
_NO_BOUND = 10


def watch_and_screen(experiment: Experiment, space: Space, ledger: Ledger, trials: int | None) -> Space:
    """The space as those leave it. A resumed study reads both from its ledger.

    Without --trials and --timeout, a study that needs no trial for each backend keeps to a few minutes.
    """
    budget, usual, is_open_ended = experiment.budget, usual_seconds(space.context), trials is None
    screens = experiment.can_screen and can_be_screened(space)
    is_short = is_open_ended and not (usual + _LONGER_SECONDS < budget.limit < math.inf)
    compiling = 0.0 if is_short else _compiling_seconds(experiment, space, trials)
    if screens and is_open_ended and budget.limit == math.inf:
        budget.keep_to(usual)
    is_program = bool(space.context.command and space.context.hooked)
    is_new = not ledger.trials and experiment.can_screen and (screens or is_program)
    if is_new:
        experiment.observer.step("watching one run of the baseline")
        seconds = min(_WATCH_SECONDS, _WATCH_SHARE * budget.left)
        # A program's dtype is not known yet, and may give it something to screen.
        experiment.watch(
            space.baseline_plan, seconds, "the baseline", screens=screens or "dtype" in space.axes, is_needed=False
        )
    if ledger.watch and (survey := ledger.watch.survey):
        if ledger.watch.diagnosis and is_new:
            experiment.observer.diagnosis(ledger.watch.diagnosis)
        known, space = len(space.left_out), space.after(survey).as_loaded(survey)
        for left_out in space.left_out[known:]:
            experiment.observer.detail(str(left_out))
        if is_new and can_be_screened(space) and ledger.watch.has_sample:
            screen(experiment, space, ledger, compiling)
        elif is_new and can_be_screened(space):
            experiment.observer.notice(_NO_SAMPLE)
    ranking = Ranking(space, ledger, experiment.job.job_length)
    names_backends = "backend" in space.axes and space.axes["backend"].explicit
    has_nothing_to_screen = screens and not can_be_screened(space) and not names_backends
    if ranking.has_screened or (is_short and has_nothing_to_screen):
        return ranking.narrowed(compiling, is_short=is_short)
    # Each backend needs a trial of its own, which a few minutes would not hold.
    budget.keep_to(math.inf)
    return space


def _compiling_seconds(experiment: Experiment, space: Space, trials: int | None) -> float:
    if experiment.budget.limit < math.inf:
        return SHARE * experiment.budget.limit
    return _COMPILING_SHARE * (forecast(experiment.job, space, trials, None)[0] or math.inf)


def left_untried(space: Space, trials: Sequence[Trial], result: Result, *, is_cut_short: bool) -> str:
    """What a longer study would go on to, and what that might bring."""
    slow = [str(value) for out in space.left_out if out.reason == SLOW_TO_PREPARE for value in out.values]
    names = [
        axis.name
        for axis in space.searched
        if is_cut_short and len({str(trial.settings.get(axis.name)) for trial in trials}) == 1
    ]
    parts = [*_screened_ahead(result, trials), *(f"backend {name}" for name in slow)]
    parts += names[:_NAMED] + [f"{len(names) - _NAMED} more settings"] * (len(names) > _NAMED)
    if not parts:
        return ""
    bound = ""
    if (diagnosis := result.diagnosis) and diagnosis.most_gain < _NO_BOUND:
        what = "job" if diagnosis.job_seconds else "steps"
        bound = f" No faster model can make the baseline's {what} more than {diagnosis.most_gain:.1f}x as fast."
    return f"Left untried: {'; '.join(parts)}.{bound} The same command goes on to them with a longer --timeout."


def _screened_ahead(result: Result, trials: Sequence[Trial]) -> list[str]:
    """Those that got no trial, though they were screened as faster than all of their dtype that did."""
    tried = {(trial.settings.get("backend"), trial.settings.get("dtype", "fp32")) for trial in trials}
    rows = [row for row in result.backends if row.screened]
    best = {row.dtype: row.screened or 1 for row in reversed(rows) if (row.backend, row.dtype) in tried}
    ahead = [row for row in rows if (row.screened or 1) > max(1, best.get(row.dtype, 1))]
    return [f"backend {row.backend} in {row.dtype}, screened at {row.screened:.2f}x" for row in ahead]
