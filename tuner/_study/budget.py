"""Says whether a study has time for something."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

# A study with its usual length spends no more than this share of it on what its result can do without.
_SPARED_SHARE = 0.7


@dataclass
class Budget:
    """--timeout cuts a launch off. The usual length of a study only keeps the next one from starting."""

    timeout_at: float = math.inf
    clock: Callable[[], float] = time.monotonic
    _usual_end: float = math.inf
    _spared_until: float = math.inf

    def keep_to(self, seconds: float) -> None:
        """Gives it a usual length, from now on."""
        self._usual_end, self._spared_until = self.clock() + seconds, self.clock() + _SPARED_SHARE * seconds

    @property
    def is_usual(self) -> bool:
        return self._usual_end < math.inf

    @property
    def left(self) -> float:
        return min(self.timeout_at, self._usual_end) - self.clock()

    @property
    def limit(self) -> float:
        """The seconds after which a launch is cut off."""
        return self.timeout_at - self.clock()

    @property
    def is_over(self) -> bool:
        return self.limit <= 0

    def fits_the_timeout(self, seconds: float) -> bool:
        """For what is worth going past the usual length."""
        return seconds < self.limit

    def allows(self, seconds: float) -> bool:
        return seconds < self.left

    def can_spare(self, seconds: float) -> bool:
        """For what the result can do without."""
        return self.allows(seconds) and self.clock() + seconds < self._spared_until
