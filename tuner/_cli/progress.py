"""A progress bar on a terminal, and plain lines elsewhere."""

import math
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from tuner._results.result import Trial
from tuner._space.values import Settings
from tuner._study.observer import Observer
from tuner._study.thresholds import expected_launches


class ProgressView(Observer):
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        # It is drawn only between measurements: a refreshing thread would take CPU from them.
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("starting the baseline")
        self._deadline, self._began = math.inf, time.monotonic()
        self._done = self._resumed = self._total = 0
        self._status = ""

    def begin(self, baseline: Settings, done: int, total: int, seconds_left: float) -> None:
        super().begin(baseline, done, total, seconds_left)
        self._deadline = time.monotonic() + seconds_left
        self._done, self._resumed, self._total, self._began = done, done, max(done, total), time.monotonic()
        if self._console.is_terminal:
            self._bar.update(self._task, completed=done, total=self._total)
            self._bar.start()

    def trial(self, trial: Trial, best: float) -> None:
        self._done += 1
        self._total = max(self._total, self._done)
        now = time.monotonic()
        left = (now - self._began) / (self._done - self._resumed) * (expected_launches(self._total) - self._done)
        self._status = (
            f"best so far {best:.2f}x, about {timedelta(seconds=round(max(0, min(left, self._deadline - now))))} left"
        )
        if self._console.is_terminal:
            self._bar.update(
                self._task, completed=self._done, total=self._total, description=self._status, refresh=True
            )
        else:
            self.notice(f"[{self._done}/{self._total}] {self.outcome(trial)}; {self._status}")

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
