"""A progress bar on a terminal, and plain lines elsewhere."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from tuner._report.wording import changes
from tuner._results.result import Trial
from tuner._space.values import Settings
from tuner._study.experiment import Observer

# About how many measurements the race, the simplification and the confirmation take, for each trial and at most.
_FINALS_PER_TRIAL, _FINALS = 2.5, 40


def expected_launches(trials: int) -> int:
    return trials + min(_FINALS, round(_FINALS_PER_TRIAL * trials))


class ProgressView(Observer):
    def __init__(self, deadline: float) -> None:
        self.baseline: Settings = {}
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        # It is drawn only between measurements: a refreshing thread would take CPU from them.
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("starting the baseline")
        self._deadline, self._began = deadline, time.monotonic()
        self._done = self._resumed = self._total = 0
        self._status = ""

    def begin(self, done: int, total: int) -> None:
        self._done, self._resumed, self._total, self._began = done, done, max(done, total), time.monotonic()
        if done:
            self.notice(f"Resuming after {done} trials.")
        if self._console.is_terminal:
            self._bar.update(self._task, completed=done, total=self._total)
            self._bar.start()

    def trial(self, trial: Trial, best: float) -> None:
        self._done += 1
        now = time.monotonic()
        left = (now - self._began) / (self._done - self._resumed) * (expected_launches(self._total) - self._done)
        self._status = (
            f"best so far {best:.2f}x, about {timedelta(seconds=round(max(0, min(left, self._deadline - now))))} left"
        )
        outcome = f"failed: {trial.failure.detail}" if trial.failure else f"{trial.speedup:.2f}x"
        outcome += " (stopped early)" * (trial.state == "pruned") + " (over a limit)" * (not trial.within_limits)
        if self._console.is_terminal:
            self._bar.update(self._task, completed=self._done, description=self._status, refresh=True)
        else:
            self.notice(
                f"[{self._done}/{self._total}] {changes(trial.settings, self.baseline)}: {outcome}; {self._status}"
            )

    def step(self, description: str) -> None:
        if self._console.is_terminal:
            self._bar.update(self._task, description=description, refresh=True)
        else:
            self.notice(description)

    def notice(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()
