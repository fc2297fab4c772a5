"""A progress bar on a terminal, and plain lines elsewhere."""

import threading
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from tuner._measure.interface import Diagnosis
from tuner._report import diagnosis as in_words
from tuner._results.result import Trial
from tuner._space.values import Settings
from tuner._study.observer import Observer

# A time left is given in minutes from here on, since it is not known to the second.
_MINUTES_FROM = 90
# A bar is redrawn after the first of these, and a log gets a line after the second.
_SILENT_BAR, _SILENT_LOG = 8.0, 30.0


class ProgressView(Observer):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        # It is drawn only every few seconds: more would take CPU from the measurements.
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("starting the baseline")
        self._done = 0
        self._doing, self._since = "starting", time.monotonic()
        self._said_at, self._closed = self._since, threading.Event()
        threading.Thread(target=self._break_silences, daemon=True).start()

    def begin(self, baseline: Settings, done: int, total: int) -> None:
        super().begin(baseline, done, total)
        self._done, self._doing, self._since = done, "measuring trials", time.monotonic()
        if self._console.is_terminal:
            self._bar.update(self._task, completed=done, total=max(done, total))
            self._bar.start()

    def trial(self, trial: Trial, best: float, total: int, seconds_left: float) -> None:
        self._done, self._doing, self._since = self._done + 1, "measuring trials", time.monotonic()
        total = max(total, self._done)
        left = f"{seconds_left / 60:.0f} min" if seconds_left >= _MINUTES_FROM else f"{seconds_left:.0f} s"
        # The baseline's trial takes far longer than the others, and says nothing of what the finals will need.
        status = "" if trial.is_baseline else f"best so far {best:.2f}x, about {left} left"
        if self._console.is_terminal:
            self._bar.update(self._task, completed=self._done, total=total, description=status, refresh=True)
        else:
            self.notice("; ".join(filter(None, [f"[{self._done}/{total}] {self.outcome(trial)}", status])))

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        self.notice("\n".join(in_words.lines(diagnosis)))

    def step(self, description: str) -> None:
        self._doing, self._since = description, time.monotonic()
        if self._bar.live.is_started:
            self._bar.update(self._task, description=description, refresh=True)
        else:
            self.notice(description)

    def notice(self, text: str) -> None:
        self._said_at = time.monotonic()
        self._console.print(text, soft_wrap=True)

    def close(self) -> None:
        self._closed.set()
        if self._console.is_terminal:
            self._bar.stop()

    def _break_silences(self) -> None:
        longest = _SILENT_BAR if self._console.is_terminal else _SILENT_LOG
        while not self._closed.wait(max(0.0, self._said_at + longest - time.monotonic())):
            if (now := time.monotonic()) < self._said_at + longest:
                continue
            self._said_at, text = now, f"still {self._doing} ({now - self._since:.0f} s)"
            if self._bar.live.is_started:
                self._bar.update(self._task, description=text, refresh=True)
            else:
                self.notice(f"  still {self._doing.split()[0]} ({now - self._since:.0f} s)")
