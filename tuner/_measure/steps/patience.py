"""How long a built-in workload or a factory is waited for, by what its baseline took."""

import math
from collections.abc import Sequence

from tuner._measure.interface import Request
from tuner._measure.process.timeouts import deadline_for
from tuner._measure.scenario import Scenario
from tuner._space.plan import LaunchPlan

# A step is hopeless once it has taken this many seconds, plus this many of the baseline's steps.
_SECONDS = 30
_STEPS = 30
# Preparing and gating may take this many of the baseline's start-ups.
_START_UPS = 6


class Patience:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self.start_seconds: float | None = None
        self.step_seconds = 0.0

    def learn(self, start_seconds: float, step_seconds: float) -> None:
        """From the first launch, which is the baseline's."""
        if self.start_seconds is None:
            self.start_seconds, self.step_seconds = start_seconds, step_seconds

    def deadline(self, requests: Sequence[Request]) -> float:
        return max(deadline_for(self._scenario, request, self.start_seconds, len(requests)) for request in requests)

    def for_a_step(self, plan: LaunchPlan) -> float:
        if self.start_seconds is None or plan.backend.compiles:
            return math.inf
        return _SECONDS + _STEPS * self.step_seconds

    def to_prepare(self, plan: LaunchPlan) -> float:
        """Capturing and quantising take minutes however short a step is, and the gate makes a dozen steps."""
        return math.inf if plan.backend.captures else self.for_a_step(plan) + _START_UPS * (self.start_seconds or 0)
