"""How much work a study has left, and when more trials are unlikely to pay."""

import math
import statistics
from collections.abc import Sequence

from tuner._results.result import Trial, is_fp32
from tuner._space.catalog.model import backend_in
from tuner._space.narrow import recipe
from tuner._space.space import Space
from tuner._study.thresholds import (
    CLEAR_LEAD,
    FEWEST_CONFIRMING_PAIRS,
    FEWEST_PAIRS,
    LEAST_GAIN,
    RESERVED_LAUNCHES,
    share_in_group,
)

# A fresh pair starts its reference too, so it takes about as long as this many trials.
FRESH_PAIR = 1.4
# The finals check every launch and seldom stop one early, so each takes as long as this many trials.
_IN_THE_FINALS = 1.2
# About how many comparisons the choice makes for each changed setting of the leader and in all, if they are quick.
_COMPARISONS_A_CHANGE = 4
_MOST_COMPARISONS = 20
_QUICK_SECONDS = 3.0
_FAR_LONGER = 2.5
# The search has settled after this many trials without a gain, and two more for each doubling of the cores.
_PATIENCE = 10
# The first trials are seeds, which say little about what the search can still find.
_SEEDS = 10


def _slower_start(leader: Trial, trials: Sequence[Trial], typical: float) -> float:
    """The first trial of a backend fills its caches, so only the later ones tell."""
    own = [trial for trial in trials if trial.sample and backend_in(trial.settings) == backend_in(leader.settings)]
    return max(0, _typical_seconds(own[1:]) - typical) if own[1:] else 0.0


def finals_seconds(space: Space, trials: Sequence[Trial], total: int, typical: float) -> float:
    """`typical` is one trial's time. Until something is clearly ahead, the finals are little more than confirming."""
    leader = min(trials[1:], key=lambda trial: trial.score, default=None)
    if leader is None or leader.score >= -CLEAR_LEAD:
        return typical * RESERVED_LAUNCHES
    slower_start, wanted = _slower_start(leader, trials, typical), len(space.changes(leader.settings))
    # A comparison starts the leader's backend on both sides, and the longer it takes the fewer are worth making.
    comparing = typical * FRESH_PAIR + 2 * slower_start
    share = min(1.0, math.sqrt(_QUICK_SECONDS / max(comparing, 1e-9)))
    comparisons = share * min(_MOST_COMPARISONS, total, _COMPARISONS_A_CHANGE * wanted)
    pairs = FEWEST_CONFIRMING_PAIRS + FEWEST_PAIRS * ((recipe(space) is not None) + (not is_fp32(leader.settings)))
    return comparisons * comparing + pairs * (typical * FRESH_PAIR + slower_start)


def seconds_alone(trial: Trial) -> float:
    return trial.seconds / share_in_group(trial.group)


def _gate_seconds(trial: Trial) -> float:
    """Nearly all of the first trials go through the gate, and few of the later ones."""
    fast_path = trial.sample and trial.sample.fast_path
    return max(0, trial.phases.get("build", 0) - fast_path.prepare_seconds) if fast_path else 0.0


def _typical_seconds(trials: Sequence[Trial]) -> float:
    """Without the baseline and a first compilation, which take far longer than what follows."""
    seconds = [seconds_alone(trial) - _gate_seconds(trial) for trial in trials]
    return statistics.fmean(each for each in seconds if each <= _FAR_LONGER * abs(statistics.median(seconds)))


def seconds_left(space: Space, trials: Sequence[Trial], total: int, group: int) -> float:
    typical = _typical_seconds(trials[1:] or trials)
    search = typical * max(0, total - len(trials)) * share_in_group(group)
    return search + _IN_THE_FINALS * finals_seconds(space, trials, total, typical)


def trials_until_settled(space: Space, trials: Sequence[Trial]) -> int:
    """The number of trials at which the search ends by itself, unless one gains before then."""
    best, latest_gain = 0.0, 0
    for count, trial in enumerate(trials[1:], 2):
        if trial.score < best - math.log(LEAST_GAIN):
            best, latest_gain = trial.score, count
    return max(_SEEDS, latest_gain) + _PATIENCE + 2 * int(math.log2(len(space.context.hardware.cores)))
