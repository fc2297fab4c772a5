"""Is told how a study goes."""

import logging
import math

from tuner._measure.interface import Diagnosis, Measurement
from tuner._results.result import Trial
from tuner._space.values import Settings, changes

_log = logging.getLogger(__name__)


class Observer:
    """This one only logs. The command line's draws a progress bar."""

    baseline: Settings

    def __init__(self) -> None:
        self._first_with: dict[str, str] = {}

    def begin(self, baseline: Settings, done: int, total: int) -> None:
        self.baseline = baseline
        if done:
            self.notice(f"Resuming after {done} trials.")

    def trial(self, trial: Trial, best: float, total: int, seconds_left: float) -> None:
        self.notice(f"{self.outcome(trial)}; best so far {best:.2f}x")

    def step(self, description: str) -> None:
        self.notice(description)

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        for finding in diagnosis.findings:
            self.notice(finding)

    def screened(self, name: str, measurement: Measurement) -> None:
        failure = measurement.failure
        gain = f"the model alone is {math.exp(-measurement.log_ratio):.2f}x as fast"
        outcome = self._failure(name, failure.detail) if failure else gain
        self.notice(f"  screened {name}: {outcome}")

    def notice(self, text: str) -> None:
        _log.info("%s", text)

    def detail(self, text: str) -> None:
        """For --verbose."""
        _log.debug("%s", text)

    def outcome(self, trial: Trial) -> str:
        """With the number that warnings, logs and the dashboard know the trial by."""
        failure = trial.failure and self._failure(f"trial {trial.number}", trial.failure.detail)
        outcome = f"failed: {failure}" if failure else f"{trial.speedup:.2f}x as fast"
        remarks = {
            "stopped early": trial.state == "pruned",
            "over a limit": not trial.within_limits,
            "other answers": trial.changes_answers and not trial.failure,
        }
        outcome += "".join(f" ({remark})" for remark, holds in remarks.items() if holds)
        if trial.is_baseline and trial.state == "pruned":
            return f"trial {trial.number}, the baseline: --timeout left no time to run it beside itself"
        if trial.is_baseline and trial.speedup:
            return f"trial {trial.number}, the baseline: two timings of it differ by {abs(trial.speedup - 1):.0%}"
        return f"trial {trial.number}, {changes(trial.settings, self.baseline)}: {outcome}"

    def _failure(self, who: str, detail: str) -> str:
        """One cause is spelt out once. A refusal follows the words that say which setting it kept from applying."""
        first = self._first_with.setdefault(detail.partition(": ")[2] or detail, who)
        return detail if first == who else min(detail, f"for the same reason as {first}", key=len)
