"""A trial or its reference within one measurement."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tuner._core.failures import Cause, Failed
from tuner._measure.interface import Request
from tuner._measure.pairing.stopping_rule import Rounds


@dataclass(eq=False)
class Side:
    request: Request
    runner: Any
    is_reference: bool
    rounds: Rounds = field(default_factory=Rounds)
    failed: Failed | None = None
    is_warm: bool = False
    # Sides that take turns have one deadline, which a slow trial can use up just before the reference's turn.
    shares_deadline: bool = False

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """A failure within is this side's. A trial's is kept in `failed`, and the reference's ends the measurement."""
        try:
            yield
        except Failed as failed:
            self.failed = failed
            if self.is_reference:
                is_the_trials = self.shares_deadline and self.is_warm and failed.failure.cause is Cause.TIMEOUT
                failed.failure = replace(failed.failure, in_reference=not is_the_trials)
                raise


@contextlib.contextmanager
def blaming_the_reference() -> Iterator[None]:
    try:
        yield
    except Failed as failed:
        failed.failure = replace(failed.failure, in_reference=True)
        raise
