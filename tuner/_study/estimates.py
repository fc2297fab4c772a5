"""How much work a study has left, and when more trials are unlikely to pay."""

import math
import statistics
from collections.abc import Sequence

from tuner._results.result import Trial
from tuner._space.space import Space
from tuner._study.thresholds import CLEAR_LEAD, DOUBTFUL_PAIRS, FEWEST_PAIRS, LEAST_GAIN, share_in_group

# A fresh pair starts its reference too, so it takes about as long as this many trials.
FRESH_PAIR = 1.4
# A workload's claim takes long turns and makes every check, which is about this many times the baseline's trial.
_CLAIMED_PAIR = 2.5
# What a pair of runs is given of a job whose end has not been seen, if no budget says otherwise; and at the least.
USUAL_PAIR_SECONDS, LEAST_PAIR_SECONDS = 120.0, 40.0
# The fewest pairs settle a gain of this size.
CLEAR_GAIN = 1.2
# About how many comparisons the choice makes for each changed setting of the leader and in all, if they are quick.
_COMPARISONS_A_CHANGE = 4
_MOST_COMPARISONS = 12
# Each doubling of the cores brings more layouts and thread counts to compare.
_COMPARISONS_A_DOUBLING = 3
_QUICK_SECONDS = 3.0
_FAR_LONGER = 2.5
# The search has settled after this many trials without a gain, and two more for each doubling of the cores.
_PATIENCE = 10
# The first trials are seeds, which say little about what the search can still find.
_SEEDS = 10


def seconds_alone(trial: Trial) -> float:
    return trial.seconds / share_in_group(trial.group)


def typical_seconds(seconds: Sequence[float]) -> float:
    """Without a first compilation, which takes far longer than what follows."""
    most = _FAR_LONGER * statistics.median_low(seconds or [0.0])
    return statistics.fmean([each for each in seconds if each <= most] or [0.0])


def pairs_for(gain: float) -> int:
    return FEWEST_PAIRS if gain > CLEAR_GAIN else DOUBTFUL_PAIRS


def pair_seconds(baseline: Trial, gain: float, launch: float) -> float:
    """Of a confirmation. `launch` is one trial's time."""
    if not (counting := baseline.sample and baseline.sample.counting):
        is_workload = "build" in baseline.phases
        return max(FRESH_PAIR * launch, is_workload * _CLAIMED_PAIR * baseline.seconds)
    if (length := counting.length) is None:
        return LEAST_PAIR_SECONDS
    return 2 * length.seconds - length.stepping_seconds * (1 - 1 / gain)


def finals_seconds(space: Space, trials: Sequence[Trial], total: int, launch: float) -> float:
    """Until something is clearly ahead, the finals are little more than confirming."""
    leader = min(trials, key=lambda trial: (trial.changes_answers, trial.score))
    gain, comparing = math.exp(-min(0, leader.score)), FRESH_PAIR * launch
    most = _MOST_COMPARISONS + _COMPARISONS_A_DOUBLING * math.log2(len(space.context.hardware.cores))
    comparisons = min(most, total, _COMPARISONS_A_CHANGE * len(space.changes(leader.settings)))
    # The longer a comparison takes, the fewer are worth making.
    share = min(1.0, math.sqrt(_QUICK_SECONDS / max(comparing, 1e-9))) if leader.score < -CLEAR_LEAD else 0.0
    return (1 + share * comparisons) * comparing + pairs_for(gain) * pair_seconds(trials[0], gain, launch)


def trials_until_settled(space: Space, trials: Sequence[Trial]) -> int:
    """The number of trials at which the search ends by itself, unless one gains before then."""
    best, latest_gain = 0.0, 0
    for count, trial in enumerate(trials[1:], 2):
        if trial.score < best - math.log(LEAST_GAIN):
            best, latest_gain = trial.score, count
    return max(_SEEDS, latest_gain) + _PATIENCE + 2 * int(math.log2(len(space.context.hardware.cores)))
