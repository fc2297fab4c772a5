"""Picks the trials that are worth measuring again."""

import itertools
import math
from collections.abc import Sequence

from threadpoolctl import threadpool_limits

from tuner._results.result import Trial
from tuner._space.catalog.model import backend_in
from tuner._space.space import THREADS, Space
from tuner._space.values import Settings
from tuner._study.sampling.gaussian_process import GaussianProcess
from tuner._study.sampling.history import History, Observation
from tuner._study.sampling.known_slow import KnownSlow

# A share of the trials race, within these bounds: one alone may be luck, and more would not fit in one group.
_TRIALS_A_FINALIST = 4
_FEWEST = 2
_MOST = 4
# A model that is new takes a few fits to settle.
_FITS = 4
# What each changed setting must gain for its trial to be preferred.
_HANDICAP = 0.005
# These come with a layout, or free cores.
_COUNTED_ELSEWHERE = {THREADS, "OMP_NUM_THREADS", "pinned"}


def how_many_race(trials: int) -> int:
    return max(_FEWEST, min(_MOST, trials // _TRIALS_A_FINALIST))


def with_handicap(space: Space, settings: Settings, log_ratio: float) -> float:
    """Each changed setting must earn its place: an idle one takes the ablation several measurements to put back."""
    return log_ratio + _HANDICAP * len(space.changes(settings).keys() - _COUNTED_ELSEWHERE)


def finalists(space: Space, trials: Sequence[Trial]) -> list[Trial]:
    """The best as measured and as modelled, in turn: one is lucky with noise, the other blind to narrow peaks."""
    trials = sorted(trials, key=lambda trial: trial.number)
    history = History([Observation(trial.number, trial.settings, trial.score) for trial in trials], [])
    is_slow = KnownSlow(space, history.finished)
    others = [trial for trial in trials if trial.score < math.inf and space.changes(trial.settings)]
    # Racing a compiled model takes long, and is of no use unless it was ahead.
    others = [each for each in others if not (backend_in(each.settings).compiles and is_slow(each.settings))] or others
    # One figure may be bad luck, so the best run again even if they read slower than the baseline.
    best = sorted(others, key=lambda trial: trial.score)[:_FEWEST]
    eligible = {trial.number: trial for trial in others if trial.score < 0 or trial in best}
    measured = sorted(eligible, key=lambda n: with_handicap(space, eligible[n].settings, eligible[n].score))
    modelled = []
    if space.searched:
        model = GaussianProcess(space)
        with threadpool_limits(1):
            for _ in range(_FITS):
                modelled = [each.number for each in model.rank(history)]
    in_turn = itertools.zip_longest(measured, filter(eligible.__contains__, modelled))
    numbers = dict.fromkeys(number for pair in in_turn for number in pair if number is not None)
    return [eligible[number] for number in numbers][: how_many_race(len(trials))]
