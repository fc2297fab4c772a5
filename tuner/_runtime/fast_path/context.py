"""What the guards of one model and of its parts share: the request, and the record of what happened."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable, ClassVar

import torch

from tuner._runtime.backends import BACKENDS
from tuner._runtime.base.agreement import GROSS, Agreement, is_judged_otherwise
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.reasons import calling_line
from tuner._runtime.fast_path.status import ORIGINAL, ModelStatus, status
from tuner._runtime.options import INT8_MODELS, ModelOptions

_MOST_PRINTED = 3
# Fallbacks may prepare for this long, and for this share of the time that the models have run.
_FALLBACK_SECONDS, _FALLBACK_SHARE = 15.0, 0.1


class Context:
    # If set, it is given each context that is made.
    on_new: ClassVar[Callable[[Context], None] | None] = None

    def __init__(self, options: ModelOptions, tolerance: Tolerance, *, trains: bool) -> None:
        """The hook has one context for all of a program's models."""
        self.options, self.tolerance, self.trains = options, tolerance, trains
        self.backend = BACKENDS[options.backend]
        self.status = status()
        self.schedules_audits = True
        # Whether even a server's call waits until its model is converted.
        self.waits_for_conversions = False
        # If set, it makes what gives a model's calls their graphs, in place of Dynamo.
        self.new_capture: Callable[[Context], Any] | None = None
        self.is_bypassed = False
        # Where the int8 models are that were judged by their task; and the least agreement of those that are in use.
        folder = os.environ.get(INT8_MODELS) if options.dtype == "int8" else None
        self.int8_folder = Path(folder) if folder else None
        self.agreement: Agreement | None = None
        # Whether this process makes and judges them, as screening does.
        self.judges = False
        # Whether a model of 16 bits computes in fp32.
        self.is_widened = False
        # Whether a batch has run without its padding, and the most streams that one call has run on.
        self.skipped_padding, self.streams = False, 1
        # For each shortcut that stderr was told could not be taken, the reason.
        self.said: dict[str, str] = {}
        # Why calls ran the original; and the first of those reasons that was a wrong answer.
        self.refusals: list[str] = []
        self.wrong_answer: str | None = None
        # How often a reason was given, and the latest.
        self.reasons, self.latest_reason = 0, ""
        self._printed: dict[str, set[str]] = {}
        # What capturing and the backend took; and that with its import and with every audit.
        self.prepare_seconds = self.setup_seconds = 0.0
        # The part of the first that fallbacks took.
        self._fallback_seconds = 0.0
        # The parts of the second which `checking_once` and `auditing` took.
        self.check_seconds = self.audit_seconds = 0.0
        # What the first audit of a real call took, for each graph or layer. A longer job does not repeat those.
        self.first_audit_seconds = 0.0
        # What the preparation depends on, roughly, to remember its cost by.
        self.prepared: set[str] = set()
        # Of the models' calls; and of those of their parts that a backend ran.
        self.fast_seconds = self.all_seconds = self.part_seconds = 0.0
        # How often a backend has run something; and, while a trial observes, which of its runners did.
        self.uses = 0
        self.used: dict[int, Any] | None = None
        if Context.on_new:
            Context.on_new(self)

    @property
    def tolerance_in_effect(self) -> Tolerance:
        """For the whole model's answers against the original's."""
        return GROSS if is_judged_otherwise(self.agreement, self.is_widened) else self.tolerance

    @property
    def can_afford_fallback(self) -> bool:
        return self._fallback_seconds < _FALLBACK_SECONDS + _FALLBACK_SHARE * self.all_seconds

    def note_dtype(self, dtype: torch.dtype) -> None:
        """Of the original. A lower precision gets no allowance for an original that has 16 bits."""
        self.is_widened |= dtype is not torch.float32 and not self.tolerance.is_lossy

    def note_agreement(self, agreement: Agreement) -> None:
        if self.agreement is None or agreement.value < self.agreement.value:
            self.agreement = agreement

    def note_use(self, runner: Any) -> None:
        self.uses += 1
        if (used := self.used) is not None:
            used[id(runner)] = runner

    def obstacle_in_modes(self) -> str | None:
        """Why this thread's calls cannot take the fast path just now, if they cannot."""
        if torch.is_autocast_enabled("cpu") and not (self.backend.follows_autocast and self.options.dtype == "fp32"):
            return "the caller has autocast on"
        if (torch.is_grad_enabled() or self.trains) and not self.backend.trains:
            return "that is for inference, so call it in eval mode and under torch.no_grad()"
        return None

    def leave_unchanged(self, name: str, reason: str) -> None:
        """For a model that gets no guard."""
        self.status.add(ModelStatus(name, ORIGINAL, reason))
        self.fall_back(name, reason)

    def say_once(self, outcome: str, reason: str) -> None:
        if outcome not in self.said:
            self.said[outcome] = reason
            print(f"tune: {outcome}: {reason}.", file=sys.stderr)

    def fall_back(self, name: str, reason: str, *, is_wrong_answer: bool = False, is_quiet: bool = False) -> None:
        """Each model's first few reasons are printed, and so is the first wrong answer."""
        self.reasons, self.latest_reason = self.reasons + 1, reason
        is_first_wrong = is_wrong_answer and not self.wrong_answer
        if is_first_wrong:
            self.wrong_answer = reason
        printed = self._printed.setdefault(name, set())
        if is_first_wrong or not (is_quiet or reason in printed or len(printed) >= _MOST_PRINTED):
            printed.add(reason)
            asked, line = f"{self.options.backend}, {self.options.dtype}", calling_line()
            where = f" It was called at {line}." if line else ""
            print(f"tune: {name} leaves the fast path ({asked}): {reason}.{where}", file=sys.stderr)
        if reason not in self.refusals:
            self.refusals.append(reason)

    @contextlib.contextmanager
    def preparing(self, *, is_fallback: bool = False) -> Iterator[None]:
        began = time.monotonic()
        try:
            with self.setting_up():
                yield
        finally:
            seconds = time.monotonic() - began
            self.prepare_seconds += seconds
            if is_fallback:
                self._fallback_seconds += seconds

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Its time is kept apart from the program's own."""
        began, earlier = time.monotonic(), self.setup_seconds
        try:
            yield
        finally:
            self.setup_seconds = earlier + time.monotonic() - began

    @contextlib.contextmanager
    def checking_once(self) -> Iterator[None]:
        """For a check that only the first call of its kind needs. It counts as preparing, and not as a slow step."""
        began, earlier = time.monotonic(), self.check_seconds
        try:
            with self.setting_up():
                yield
        finally:
            self.check_seconds = earlier + time.monotonic() - began

    @contextlib.contextmanager
    def auditing(self) -> Iterator[None]:
        """For a check that recurs for as long as the program runs."""
        began, earlier = time.monotonic(), self.audit_seconds
        try:
            with self.setting_up():
                yield
        finally:
            self.audit_seconds = earlier + time.monotonic() - began

    def note_first_audit(self, seconds: float) -> None:
        self.first_audit_seconds += seconds

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        self.is_bypassed = True
        try:
            yield
        finally:
            self.is_bypassed = False
