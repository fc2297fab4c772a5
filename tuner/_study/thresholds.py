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
# Fresh pairs in a confirmation: with fewer, Student's interval widens quickly.
PAIRS = 6
# An undecided confirmation goes on, six pairs at a time, up to this many.
MOST_PAIRS = 24
# It is undecided while its interval holds both no gain and one of this size.
UNDECIDED_GAIN = 1.1
# The fewest that give an interval of any use, and the fewest that a verdict rests on.
FEWEST_PAIRS = 3
FEWEST_CONFIRMING_PAIRS = 4
# The choice stops while there is still time for this many launches, which the confirmation needs.
RESERVED_LAUNCHES = 7
# About how many measurements the choice and the confirmation take in a full study.
_FINALS_LAUNCHES = 35
# A short study has fewer settings to compare.
_FINALS_PER_TRIAL = 2.5
# This much of a trial's time is the reference's turns and waiting for imports, which a group shares.
_SHARED = 0.35


def share_in_group(group: int) -> float:
    """About what a trial in a group of this size takes, as a share of its time on its own."""
    return 1 - _SHARED + _SHARED / group


def expected_launches(trials: int) -> int:
    return trials + min(_FINALS_LAUNCHES, max(RESERVED_LAUNCHES + 2, round(_FINALS_PER_TRIAL * trials)))


def aimed_seconds(context: Context) -> float:
    """Four minutes on two cores. More cores have more layouts to try, and a server's rate must be held."""
    return 240 * (max(1.0, math.log2(len(context.hardware.cores))) + context.serves)
