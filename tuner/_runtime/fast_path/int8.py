"""Makes the int8 model of one graph, and judges it by its task."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

import torch
from torch import fx

from tuner._runtime.backends.interface import Kept
from tuner._runtime.backends.support import cache
from tuner._runtime.backends.support.calls import samples_in
from tuner._runtime.base.agreement import Agreement
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.judged import judged_earlier, most_lost, newly_judged, split
from tuner._runtime.fast_path.program import Program
from tuner._runtime.fast_path.task import agreement_of, expected_by_row

Inputs = Sequence[Any]


def judged_int8(
    context: Context,
    module: fx.GraphModule,
    weights: Sequence[torch.Tensor],
    task: str | None,
    batches: Sequence[Inputs],
    build: Callable[[list[Inputs], Kept], Program],
) -> Program | None:
    """The graph's program from its judged model. None leaves a trial to calibrate, and to meet the tolerance."""
    if context.int8_folder is None:
        return None
    key = cache.key(code_of(module), weights)
    if not (context.judges and task):
        return judged_earlier(context, key, lambda folder: build([], Kept(folder)))

    def make(folder: Path) -> tuple[Program, Agreement] | None:
        if (parts := split([(each, _rows_in(each, weights)) for each in batches])) is None:
            return None
        calibration, held_out = parts
        program = build(calibration, Kept(folder, (expected_by_row, task, most_lost(task))))
        got = torch.cat([_answer(program.run(inputs, {})) for inputs in held_out])
        want = torch.cat([_answer(module.forward(*inputs)) for inputs in held_out])
        return program, agreement_of(task, got, want)

    return newly_judged(context, key, make)


def _rows_in(inputs: Inputs, weights: Sequence[torch.Tensor]) -> int:
    own = set(map(id, weights))
    return samples_in([each for each in inputs if id(each) not in own])


def _answer(results: Sequence[Any]) -> Any:
    return next(each for each in results if each.numel())


def code_of(module: fx.GraphModule) -> list[str]:
    """Its operators and how they are joined, without the names that Dynamo gives in one process and not another."""
    places = {node: index for index, node in enumerate(module.graph.nodes)}
    return [
        repr((getattr(node.target, "__name__", node.target), fx.node.map_arg((node.args, node.kwargs), places.get)))
        for node in places
        if node.op != "placeholder"
    ]
