"""What the guards of one model and of its parts share: the request, and the record of what happened."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from tuner._backends import BACKENDS
from tuner._backends.support.calls import Call
from tuner._worker.options import ModelOptions


class Context:
    def __init__(
        self, model: object, options: ModelOptions, tolerance: float, trains: bool, calibration: list[Call]
    ) -> None:
        """`model` is the one that `calibration` is for. The hook has one context for all models, and names none."""
        self.options, self.tolerance, self.trains, self.calibration = options, tolerance, trains, calibration
        self.root = weakref.ref(model) if model is not None else lambda: None
        self.backend = BACKENDS[options.backend]
        # Held while a kind of call is prepared and checked.
        self.lock = threading.RLock()
        self.is_bypassed = False
        # Only in a trial that repeats an earlier one's model settings, and never in a confirmation or in production.
        self.skips_one_check = False
        # No check may then be put off, or the gate would judge the original in place of the fast path.
        self.is_gated = False
        # Why calls ran the original; and the first of those reasons that was a wrong answer.
        self.refusals: list[str] = []
        self.wrong_answer: str | None = None
        # What the backend took; and that with its import and with every check.
        self.prepare_seconds = self.setup_seconds = 0.0
        # What the preparation depends on, roughly, to remember its cost by.
        self.prepared: list[Any] = []
        self.fast_seconds = self.all_seconds = 0.0
        # The runners that were called since this was last cleared.
        self.used: dict[int, Any] = {}

    def fall_back(self, model: object, reason: str) -> None:
        if not self.refusals:
            asked = f"{self.options.backend}, {self.options.dtype}"
            print(f"tune: {type(model).__name__} leaves the fast path ({asked}): {reason}.", file=sys.stderr)
        if reason not in self.refusals:
            self.refusals.append(reason)

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        self.is_bypassed = True
        try:
            yield
        finally:
            self.is_bypassed = False


# The fast paths of this process, kept only in a trial.
CONTEXTS: list[Context] = []
