"""The thresholds that several phases share. Differences are logarithms of ratios, so 0.01 is about 1%."""

# A smaller gain is not worth a change to production, however sure it is.
LEAST_GAIN = 1.03
# The interval must start above this, so that a bias too small to see cannot make a gain.
LEAST_LOW = 1.01
# Settings this close count as equal, and those that use fewer cores win.
TIE = 0.01
# Fresh pairs in a confirmation: with fewer, Student's interval widens quickly.
PAIRS = 6
# The fewest that give an interval of any use.
FEWEST_PAIRS = 3
# The race and the ablation stop while there is still time for this many launches, which the confirmation needs.
RESERVED_LAUNCHES = 10
# About how many measurements the race, the ablation and the confirmation take in a full study.
FINALS_LAUNCHES = 40
