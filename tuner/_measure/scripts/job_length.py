"""How long the whole job takes, which is found out only as far as a decision depends on it."""

import time

from tuner._measure.scripts.look import Look, length_within
from tuner._measure.steps.run import Setup
from tuner._worker.protocol import Brief

# A job that is no longer than this is confirmed on whole runs.
SHORT_SECONDS = 40.0
# The job is watched for no longer than this, nor for more than this share of the time that is left.
_MOST_SECONDS = 180.0
_TIME_SHARE = 0.3


class JobLength:
    def __init__(self, setup: Setup, look: Look, brief: Brief) -> None:
        self._setup, self._look, self._brief = setup, look, brief
        self.known = look.length
        # It has been seen to run for this long without ending.
        self.at_least = 0.0

    def watch(self, seconds: float, limit: float) -> None:
        """Each new look is at least twice as long as the last, so that they add up to little."""
        longest = min(_MOST_SECONDS, _TIME_SHARE * (limit - time.monotonic()))
        length = min(longest, max(SHORT_SECONDS, seconds, 2 * self.at_least))
        if self.known is None and min(seconds, length / 1.5) > self.at_least:
            self.known, self.at_least = length_within(self._setup, self._look, self._brief, length), length
