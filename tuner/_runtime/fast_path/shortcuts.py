"""Runs a graph's program without a batch's padding, and on several streams, wherever that changes nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.streams import Streams, streams_for
from tuner._runtime.fast_path.batch import Batch, Group, mask_among, rows_among
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.piece import Plan
from tuner._runtime.fast_path.program import Program
from tuner._runtime.fast_path.real_tokens import RealTokens, Tokens
from tuner._runtime.fast_path.rehearsal import Rehearsal
from tuner._runtime.fast_path.row_groups import EvenGroups, RowGroups, TrimmedGroups, joined
from tuner._runtime.fast_path.stages import Extremes

PADDING_KEPT, STREAMS_UNUSED = "the padding is still computed", "the streams are not used"


class Shortcuts:
    def __init__(
        self, rehearsal: Rehearsal, inputs: Sequence[Any], small: Sequence[Any], context: Context, *, live: bool
    ) -> None:
        """`small` are the inputs that were rehearsed."""
        self._context, module, self._has_run = context, rehearsal.module, False
        self._trimmed: TrimmedGroups | None = None
        self._tokens: RealTokens | None = None
        self._even: EvenGroups | None = None
        if context.options.skip_padding and (mask := mask_among(module, inputs)) is not None:
            with self._or_else(PADDING_KEPT):
                self._skip_padding(Batch(module, inputs, mask, has_mask=True), rehearsal, live)
        if context.options.streams > 1 and (leader := rows_among(module)) is not None:
            with self._or_else(STREAMS_UNUSED):
                _require_pure(rehearsal, live)
                self._use_streams(Batch(module, inputs, leader, has_mask=False), inputs, small)

    @property
    def plan(self) -> Plan:
        even, streams = self._even, self.streams
        fixed = dict.fromkeys(even.batch.rows, even.fixed_rows) if even and even.fixed_rows else {}
        return Plan(streams.count if streams else 1, fixed)

    @property
    def streams(self) -> Streams | None:
        """A fork has streams of its own, or too few threads for any."""
        with self._or_else(STREAMS_UNUSED):
            return streams_for(self._context.options.streams) if self._even else None
        self._even = None
        return None

    def run(self, program: Program, inputs: Sequence[Any], extremes: Extremes) -> Sequence[Any]:
        rows, groups = self._groups(inputs)
        if not (rows and groups):
            return self._run_whole(program, inputs, extremes)
        self._context.skipped_padding |= rows is self._trimmed

        def run(group: Group) -> Sequence[Any]:
            return self._run_whole(program, rows.batch.cut(inputs, group), extremes, is_cut=rows is self._trimmed)

        if (streams := self.streams) is None:
            return joined([run(group) for group in groups], groups)
        # Backends lay their weights out at the first run, and a profiler sees only its own thread.
        is_first_alone = not self._has_run or torch._C._autograd._profiler_enabled()
        parts = [run(groups[0])] if is_first_alone else []
        self._has_run = True
        parts += streams.map(run, groups[len(parts) :])
        self._context.streams = max(self._context.streams, min(streams.count, len(groups)))
        return joined(parts, groups)

    def look_ahead(self, inputs: Sequence[Any]) -> None:
        """Follows the tokens now, if this call needs that, so that its run draws only the model's random numbers."""
        if not self._groups(inputs)[1]:
            self._real_tokens(inputs)

    def batches(self, inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """The inputs as the program gets them."""
        rows, groups = self._groups(inputs)
        return [rows.batch.cut(inputs, group) for group in groups] if rows and groups else [inputs]

    def telling_rows(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """Where rows are known to stay apart, a few of them check a new range at a fraction of the batch's cost."""
        rows, groups = self._groups(inputs)
        return rows.telling_rows(inputs) if rows and len(groups) > 1 else None

    def _skip_padding(self, batch: Batch, rehearsal: Rehearsal, live: bool) -> None:
        """Trimmed groups save attention's work too, so the real tokens alone are for the calls that allow none."""
        backend, checking = self._context.backend, self._context.checking_once
        if not (backend.captures or backend.compiles or rehearsal.writes_to_inputs):
            self._tokens = RealTokens(batch, checking)
        try:
            _require_pure(rehearsal, live)
            self._trimmed = TrimmedGroups(batch, checking)
        except Refusal:
            if self._tokens is None:
                raise

    def _use_streams(self, batch: Batch, inputs: Sequence[Any], small: Sequence[Any]) -> None:
        context = self._context
        if not context.backend.has_streams or torch.is_autocast_enabled("cpu"):
            raise Refusal("this backend has none, or the caller has autocast on")
        streams, self._even = streams_for(context.options.streams), EvenGroups(batch, small)
        # The int8 model that was judged must serve batches of any size.
        if context.backend.own_runtime and not context.int8_folder:
            self._even.fix_rows(inputs, streams.count, streams.threads)

    def _groups(self, inputs: Sequence[Any]) -> tuple[RowGroups | None, list[Group]]:
        streams, trimmed, even = self.streams, self._trimmed, self._even
        room = (streams.count, streams.threads) if streams else (1, torch.get_num_threads())
        if trimmed and trimmed.batch.fits(inputs):
            try:
                is_padded_at_the_end = self._tokens is None or inputs[trimmed.batch.leader][:, 0].all()
                if is_padded_at_the_end and (groups := trimmed.groups(inputs, *room)):
                    return trimmed, groups
            except Refusal as refusal:
                self._trimmed = None
                if self._tokens is None:
                    self._context.say_once(PADDING_KEPT, str(refusal))
        return (even, even.groups(inputs, *room)) if streams and even and even.batch.fits(inputs) else (None, [])

    def _run_whole(
        self, program: Program, inputs: Sequence[Any], extremes: Extremes, *, is_cut: bool = False
    ) -> Sequence[Any]:
        if is_cut or (tokens := self._real_tokens(inputs)) is None:
            return program.run(inputs, extremes)
        with tokens.in_use():
            results = program.run(inputs, extremes)
        self._context.skipped_padding |= tokens.were_gathered
        return results

    def _real_tokens(self, inputs: Sequence[Any]) -> Tokens | None:
        tokens = self._tokens
        with self._or_else(PADDING_KEPT):
            return tokens.of(inputs) if tokens else None
        self._tokens = None
        return None

    @contextlib.contextmanager
    def _or_else(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self._context.say_once(outcome, str(refusal))


def _require_pure(rehearsal: Rehearsal, live: bool) -> None:
    if live or torch.is_grad_enabled() or rehearsal.is_random or rehearsal.writes_to_inputs:
        raise Refusal("it needs gradients, draws random numbers or writes to tensors")
