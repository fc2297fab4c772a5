"""The thresholds that several phases share. Differences are logarithms of ratios, so 0.01 is about 1%."""

import math

from tuner._space.setting import Context

# Without --trials, a search that keeps finding gains ends here.
DEFAULT_TRIALS = 50
# A smaller gain is not worth a change to production, however sure it is.
LEAST_GAIN = 1.03
# The interval must start above this, so that a bias too small to see cannot make a gain.
LEAST_LOW = 1.01
# Settings this close count as equal, and those that use fewer cores win.
TIE = 0.01
# A smaller lead may be luck.
CLEAR_LEAD = 0.06
# How much two processes with the same settings are expected to differ, until a study has seen that for itself.
USUAL_NOISE = 0.04
# The fresh pairs of a confirmation: for a clear gain, expected for a small one, between two looks, and at the most.
FEWEST_PAIRS, DOUBTFUL_PAIRS, USUAL_PAIRS, MOST_PAIRS = 2, 4, 6, 24
# A confirmation is undecided while its interval holds both no gain and one of this size.
UNDECIDED_GAIN = 1.1
# About how many measurements the choice and the confirmation take: at the least, for each trial, and at the most.
_FINALS_LAUNCHES = 9, 2.5, 35
# This much of a trial's time is the reference's turns and waiting for imports, which a group shares.
_SHARED = 0.35


def share_in_group(group: int) -> float:
    """About what a trial in a group of this size takes, as a share of its time on its own."""
    return 1 - _SHARED + _SHARED / group


def expected_launches(trials: int) -> int:
    least, each, most = _FINALS_LAUNCHES
    return trials + min(most, max(least, round(each * trials)))


def usual_seconds(context: Context) -> float:
    """Under six minutes on two cores. More cores have more layouts to try, and a server's rate must be held."""
    return 330 + 240 * (max(1.0, math.log2(len(context.hardware.cores))) - 1 + context.serves)
