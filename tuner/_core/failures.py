"""Why a measurement gave no figure."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Cause(str, Enum):
    """The values are stored in studies and shown to users."""

    ACCURACY = "accuracy"
    CRASH = "crash"
    IMPLAUSIBLE = "implausible"
    # The user's mistake, which no other settings would mend, so it ends the study.
    INPUT = "input"
    KILLED = "killed"
    LOST = "lost"
    MEMORY = "memory"
    METRIC = "metric"
    MISMATCH = "mismatch"
    NAN = "nan"
    NO_STEPS = "no_steps"
    OPENMP = "openmp"
    # An exception in tune's own code.
    OURS = "tune"
    # Only earlier formats stored it.
    PREPARATION = "preparation"
    REFUSED = "refused"
    SLOW = "slow"
    START = "start"
    TIMEOUT = "timeout"
    UNFIT = "unfit"

    def __str__(self) -> str:
        return self.value


# These come from the clock, the machine or tune rather than from the settings, so one of them decides nothing.
PASSING = (Cause.TIMEOUT, Cause.SLOW, Cause.LOST, Cause.KILLED, Cause.START, Cause.OURS)


@dataclass(frozen=True)
class Failure:
    cause: Cause
    detail: str
    in_reference: bool = False

    @property
    def is_passing(self) -> bool:
        """Whether it says nothing about the settings that were measured."""
        return self.in_reference or self.cause in PASSING


class Failed(Exception):
    """Carries a failure from where it is seen up to the measurer."""

    def __init__(self, cause: Cause, detail: str, log: str = "") -> None:
        super().__init__(detail)
        self.failure, self.log = Failure(cause, detail), log


def quoted_end(log: str, lines: int) -> list[str]:
    """The last lines of a program's output, as an error shows them."""
    return [f"| {line[:300]}" for line in log.strip().splitlines()[-lines:]]
