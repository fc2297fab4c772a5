"""Decides which calls are run both ways, and what follows from the two answers and the two times."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.base import judge
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path import heap, outputs
from tuner._runtime.fast_path.engine import Declined
from tuner._runtime.fast_path.task import Tally

# Calls 2, 4, 8 and so on are audited while the audits have taken less than this share of the fast path's own time,
_SHARE = 0.0075
# or less than this many seconds in all.
_FREE_SECONDS = 0.1
# The first of those comes no later than this call, whatever it costs.
_FIRST_BY_CALL = 8
# Any call is audited while they have taken less than this share, so the gaps stop growing in a long-lived server.
_STEADY_SHARE = 0.002
# The checked range reaches this many times as far as what was checked, so that a drift is not audited at each call.
_EXACT_MARGIN = 2.0
_LOSSY_MARGIN = 1.25
# Numbers that are all this many times smaller than any before are outside it too.
_SHRINKAGE = 8
# A fast path is left once it has taken this many times as long as the original, in this many audits in a row.
_SLOWER = 1.1
_SLOWER_AUDITS = 4
# An original that takes this long has left much in the heap that no fast call reuses, and a trim is cheap beside it.
_TRIM_SECONDS = 0.05


class Slower(Refusal):
    """The fast path is not."""


class Audit:
    """The record of one graph's or one layer's audits."""

    # How many comparisons this process has made.
    comparisons = 0

    def __init__(
        self,
        tolerance: Tolerance,
        *,
        is_scheduled: bool,
        free_seconds: float = _FREE_SECONDS,
        task: str | None = None,
        on_first: Callable[[float], None] = lambda _: None,
    ) -> None:
        """A trial measures the speed itself, so there only values outside the checked range are audited.

        With a task, the answers must agree in that, and the tolerance only bounds a gross error. `on_first` hears what
        the first audit of a real call took, which is the only one that is not held to a share of the time.
        """
        self._on_first = on_first
        self._tally = Tally(task) if task else None
        self._tolerance, self._is_scheduled, self._free_seconds = tolerance, is_scheduled, free_seconds
        self._calls, self._next_call = 0, 2
        self._fast_seconds = self._audit_seconds = self._latest_seconds = 0.0
        # What an audit costs, in calls of the fast path.
        self._calls_an_audit = 2.0
        self._slower_audits = 0
        # For each input or size: the least and the greatest value that count as checked, and the least peak.
        self._ranges: dict[str, tuple[float, float, float]] = {}
        # The first sizes that were checked, until others have been.
        self._only_sizes: Sequence[int] | None = None
        self._has_begun = self._is_in_doubt = False
        # For each output: the latest rows of both answers.
        self._rows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def needs_all_rows(self) -> bool:
        """A lower precision's distance is judged over a batch."""
        return self._tolerance.is_lossy and self._tally is None

    def count(self, seconds: float) -> None:
        self._calls += 1
        self._fast_seconds += seconds
        self._latest_seconds = seconds or self._latest_seconds

    def is_due(self) -> bool:
        if not self._is_scheduled:
            return False
        cost = self._audit_seconds + self._calls_an_audit * self._latest_seconds
        if self._calls + 1 < self._next_call:
            # A slower path is audited at every other call until that is settled.
            looks_again = self._slower_audits > 0 and self._calls % 2 == 1
            return self._is_in_doubt or looks_again or cost < _STEADY_SHARE * self._fast_seconds
        # Whether the original is the faster must not wait, and neither must the first look at that.
        is_urgent = self._slower_audits > 0 or (not self._audit_seconds and self._calls + 1 >= _FIRST_BY_CALL)
        return self._is_in_doubt or is_urgent or cost <= max(self._free_seconds, _SHARE * self._fast_seconds)

    def is_new(self, extremes: Mapping[str, tuple[float, float]], sizes: Sequence[int]) -> bool:
        """Whether the call has values outside the checked range, or is the first with other sizes."""
        for name, (least, greatest) in extremes.items():
            lowest, highest, least_peak = self._ranges.get(name, (math.inf, -math.inf, 0))
            if least < lowest or greatest > highest or 0 < max(-least, greatest) < least_peak:
                return True
        return self._only_sizes is not None and sizes != self._only_sizes

    def accepts(self, got: Sequence[Any], want: Sequence[Any]) -> bool:
        """Raises `WrongAnswer`. False means that this call's few rows look wrong, and that more must decide."""
        tolerance = self._tolerance
        Audit.comparisons += 1
        if self._tally:
            judge.require_within(outputs.worst_error(got, want, tolerance), tolerance, "its outputs")
            self._tally.add(got, want)
            return True
        error = outputs.worst_error(got, want, tolerance, fewest_rows=1)
        self._is_in_doubt = False
        if tolerance.is_lossy and error < math.inf:
            pooled = [self._with_earlier_rows(index, *pair) for index, pair in enumerate(zip(got, want))]
            if error > tolerance.limit:
                doubts = [self._is_doubtful(*pair, *rows) for pair, rows in zip(zip(got, want), pooled)]
                self._is_in_doubt = any(doubts)
                return not self._is_scheduled
        judge.require_within(error, tolerance, "its outputs")
        return True

    def compare(self, both: Callable[[], tuple[Sequence[Any], Sequence[Any]]], fast_seconds: float | None) -> None:
        """`both` gives the fast answers, and the reference's that it works out. Without a time, no speed is judged."""
        began = time.perf_counter()
        got, want = both()
        seconds = time.perf_counter() - began
        if not self.accepts(got, want):
            raise Declined
        if fast_seconds is not None:
            self.note_times(fast_seconds, seconds, time.perf_counter() - began)

    def note_checked(self, extremes: Mapping[str, tuple[float, float]]) -> None:
        margin = _LOSSY_MARGIN if self._tolerance.is_lossy else _EXACT_MARGIN
        for name, (least, greatest) in extremes.items():
            lowest, highest, least_peak = self._ranges.get(name, (math.inf, -math.inf, math.inf))
            peak = max(-least, greatest)
            reach = (margin - 1) * max((abs(x) for x in (least, greatest) if abs(x) < 1e30), default=0)
            small = peak / _SHRINKAGE if self._tolerance.is_lossy and isinstance(peak, float) else 0
            self._ranges[name] = min(lowest, least - reach), max(highest, greatest + reach), min(least_peak, small)

    def note_sizes(self, sizes: Sequence[int]) -> None:
        self._only_sizes = sizes if not self._has_begun or sizes == self._only_sizes else None
        self._has_begun = True

    def note_times(self, fast: float, original: float, extra: float) -> None:
        """`extra` is what the audit added to its call. Raises `Slower`."""
        if original > _TRIM_SECONDS:
            heap.trim()
        if not self._audit_seconds:
            self._on_first(extra)
        self._audit_seconds, self._calls_an_audit = self._audit_seconds + extra, extra / fast
        while self._next_call <= self._calls + 1:
            self._next_call *= 2
        self._slower_audits = self._slower_audits + 1 if fast > _SLOWER * original else 0
        if self._is_scheduled and self._slower_audits >= _SLOWER_AUDITS:
            raise Slower(f"it took {fast / original:.1f} times as long as the original")

    def _with_earlier_rows(self, index: int, got: Any, want: Any) -> tuple[Any, Any]:
        """An output with few rows, together with those of earlier audits."""
        if not outputs.holds_fractions(want) or _rows_in(want) >= judge.FEWEST_ROWS:
            return got, want
        pair = [each.detach().reshape(each.shape if each.dim() > 1 else (1, -1)) for each in (got, want)]
        earlier = self._rows.get(index)
        if earlier is not None and earlier[1].shape[1:] == pair[1].shape[1:]:
            pair = [torch.cat([old[-judge.FEWEST_ROWS :], new]) for old, new in zip(earlier, pair)]
        self._rows[index] = pair[0].clone(), pair[1].clone()
        return self._rows[index]

    def _is_doubtful(self, got: Any, want: Any, all_got: Any, all_want: Any) -> bool:
        """Raises `WrongAnswer` if there are enough numbers to tell."""
        tolerance = self._tolerance
        if outputs.worst_error([got], [want], tolerance, fewest_rows=1) <= tolerance.limit:
            return False
        if not outputs.holds_fractions(want) or want.numel() >= judge.FEWEST_ROWS:
            judge.require_within(outputs.worst_error([got], [want], tolerance), tolerance, "its outputs")
        if _rows_in(all_want) < judge.FEWEST_ROWS:
            return True
        judge.require_within(outputs.worst_error([all_got], [all_want], tolerance), tolerance, "its outputs")
        return False


def _rows_in(tensor: torch.Tensor) -> int:
    """As many as its longest column has. A vector may be one row."""
    return tensor.numel() // max(1, tensor.shape[1], tensor.shape[-1]) if tensor.dim() > 1 else 1
