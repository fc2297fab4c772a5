"""What a winner is shown beside: the best exact settings, faster ones with other text, and ipexrun's recipe."""

import contextlib

from tuner._results.result import Confirmed, Interval, Result, Trial, is_fp32
from tuner._space.narrow import recipe
from tuner._space.space import Space, key_of
from tuner._study.confirm import NotConfirmed, compare, compare_briefly
from tuner._study.experiment import Experiment
from tuner._study.thresholds import FEWEST_PAIRS, LEAST_GAIN


def best_fp32(experiment: Experiment, space: Space, winner: Confirmed, trials: list[Trial]) -> Confirmed | None:
    """For a winner of reduced precision, the alternative."""
    if is_fp32(space.changes(winner.settings)):
        return None
    return _best_of(
        [trial for trial in trials[1:] if is_fp32(trial.settings)], "fp32 settings", experiment, space, winner
    )


def best_same_text(
    experiment: Experiment, space: Space, winner: Confirmed, trials: list[Trial], fp32: Confirmed | None
) -> Confirmed | None:
    """For a winner whose greedy text is not the baseline's, the alternative."""
    if winner.sample.same_text is not False:
        return None
    same = [trial for trial in trials if trial.sample and trial.sample.same_text]
    if fp32 and min(same, key=lambda trial: trial.score, default=trials[0]).settings == fp32.settings:
        return fp32
    return _best_of(same, "settings with the same text", experiment, space, winner)


def best_other_text(experiment: Experiment, space: Space, result: Result, held_back: list[Trial]) -> Confirmed | None:
    """The fastest of the settings that were held back for their text, if they were ahead of what is exported."""
    best = max(held_back, key=lambda trial: trial.speedup or 0, default=None)
    if best is None or best.sample is None or not best.speedup or best.speedup < LEAST_GAIN * result.speedup.estimate:
        return None
    with contextlib.suppress(NotConfirmed):
        if experiment.can_spare_time_for(FEWEST_PAIRS):
            experiment.observer.step("measuring the best settings that may change the text")
            found = compare(experiment, space.plan(best.settings), space.baseline_plan, FEWEST_PAIRS, whole=True)
            return found if found.speedup.estimate > result.speedup.estimate else None
    return Confirmed(best.settings, Interval(*[best.speedup] * 3), 0, best.sample, result.baseline_sample)


def _best_of(
    trials: list[Trial], what: str, experiment: Experiment, space: Space, winner: Confirmed
) -> Confirmed | None:
    best = min(trials, key=lambda trial: trial.score, default=None)
    if best is None or best.sample is None:
        return None
    if best.score >= 0 or not space.changes(best.settings):
        return Confirmed(space.baseline, Interval(), 0, winner.reference, winner.reference)
    with contextlib.suppress(NotConfirmed):
        if experiment.can_spare_time_for(FEWEST_PAIRS):
            experiment.observer.step(f"measuring the best {what}")
            return compare(experiment, space.plan(best.settings), space.baseline_plan, FEWEST_PAIRS, whole=True)
    return None


def over_recipe(experiment: Experiment, space: Space, winner: Confirmed, trials: list[Trial]) -> Interval | None:
    settings = recipe(space)
    ran = [key_of(trial.settings) for trial in trials if trial.sample]
    # A server's pairs take too long to spend on a side question.
    if (
        settings is None
        or winner.sample.curve
        or key_of(settings) not in ran
        or not experiment.can_spare_time_for(FEWEST_PAIRS)
    ):
        return None
    experiment.observer.step("comparing with ipexrun's recipe")
    with contextlib.suppress(NotConfirmed):
        return compare_briefly(experiment, space.plan(winner.settings), space.plan(settings)).speedup
    return None
