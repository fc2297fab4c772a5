"""A graph's program, run without the padding of a batch for as long as that is shown to change nothing."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.padding import Group, Padding, mask_among
from tuner._runtime.fast_path.program import Program
from tuner._runtime.fast_path.stages import Extremes


class Unpadded:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], context: Context, *, is_pure: bool) -> None:
        self._context = context
        self._padding: Padding | None = None
        if not context.options.skip_padding or (mask := mask_among(module, inputs)) is None:
            return
        try:
            if not is_pure or torch.is_grad_enabled():
                raise Refusal("it needs gradients, draws random numbers or writes to tensors")
            self._padding = Padding(module, inputs, mask)
        except Refusal as refusal:
            self._give_up(refusal)

    def run(self, program: Program, inputs: Sequence[Any], extremes: Extremes) -> Sequence[Any]:
        padding, groups = self._padding, self._groups(inputs)
        if not (padding and groups):
            return program.run(inputs, extremes)
        self._context.skipped_padding = True
        return padding.run(lambda values: program.run(values, extremes), inputs, groups)

    def batches(self, inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """The inputs as the program gets them."""
        padding, groups = self._padding, self._groups(inputs)
        return [padding.cut(inputs, group) for group in groups] if padding and groups else [inputs]

    def telling_rows(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """Where rows are known to stay apart, a few of them check a new range at a fraction of the batch's cost."""
        padding, groups = self._padding, self._groups(inputs)
        return padding.telling_rows(inputs) if padding and len(groups) > 1 else None

    def _groups(self, inputs: Sequence[Any]) -> list[Group]:
        try:
            return self._padding.groups(inputs, self._context.checking_once) if self._padding else []
        except Refusal as refusal:
            self._give_up(refusal)
            return []

    def _give_up(self, refusal: Refusal) -> None:
        self._padding = None
        if not self._context.has_kept_padding:
            self._context.has_kept_padding = True
            print(f"tune: the padding is still computed: {refusal}.", file=sys.stderr)
