"""A progress bar on a terminal, and plain lines elsewhere."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from tuner._cli.console import notice
from tuner._results.result import Trial
from tuner._space.values import Settings
from tuner._study.observer import Observer

# A time left is given in minutes from here on, since it is not known to the second.
_MINUTES_FROM = 90


class ProgressView(Observer):
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        # It is drawn only between measurements: a refreshing thread would take CPU from them.
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("starting the baseline")
        self._done = 0

    def begin(self, baseline: Settings, done: int, total: int) -> None:
        super().begin(baseline, done, total)
        self._done = done
        if self._console.is_terminal:
            self._bar.update(self._task, completed=done, total=max(done, total))
            self._bar.start()

    def trial(self, trial: Trial, best: float, total: int, seconds_left: float) -> None:
        self._done += 1
        total = max(total, self._done)
        left = f"{seconds_left / 60:.0f} min" if seconds_left >= _MINUTES_FROM else f"{seconds_left:.0f} s"
        # The baseline's trial takes far longer than the others, and says nothing of what the finals will need.
        status = "" if trial.is_baseline else f"best so far {best:.2f}x, about {left} left"
        if self._console.is_terminal:
            self._bar.update(self._task, completed=self._done, total=total, description=status, refresh=True)
        else:
            self.notice("; ".join(filter(None, [f"[{self._done}/{total}] {self.outcome(trial)}", status])))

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


class WarningsView(Observer):
    """For the commands that measure without a study: it shows notices and no progress."""

    def step(self, description: str) -> None:
        self.detail(description)

    def notice(self, text: str) -> None:
        notice(text)
