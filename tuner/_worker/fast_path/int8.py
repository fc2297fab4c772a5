"""Makes, judges and keeps the int8 model of one graph, so that trials and production run that very model."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable

import torch
from torch import fx

from tuner._backends.interface import Kept, Refusal
from tuner._backends.support import cache
from tuner._backends.support.calls import samples_in
from tuner._core.agreement import AGREEMENT_FILE, FEWEST_INPUTS, LABELS, REQUIRED, Agreement
from tuner._core.folders import cache_folder, checksum_of
from tuner._core.judge import WrongAnswer
from tuner._core.messages import decode
from tuner._worker.fast_path.context import Context
from tuner._worker.fast_path.program import Program
from tuner._worker.fast_path.task import agreement_of, expected_by_row

# More inputs change the ranges no further, and each costs time at every layer that is tried in floating point.
_MOST_CALIBRATED = 128
_MOST_JUDGED = 1024
# Layers are chosen to lose no more than this share of what may be lost, since other inputs will lose more or less.
_AIM = {LABELS: 0.6}
_USUAL_AIM = 0.9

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
    model, made = _Int8Model(context.int8_folder, module, weights), None
    if context.judges and task:
        began = time.monotonic()
        made = model.make(task, [(each, _rows_in(each, weights)) for each in batches], build)
        # The model travels with the export, so no start of the program pays for making it.
        context.prepare_seconds -= time.monotonic() - began
    elif stored := model.stored():
        made = build([], stored[0]), stored[1]
    # A study's own folder lies in the cache. Any other is an export.
    elif Path(cache_folder()) not in context.int8_folder.parents:
        raise Refusal(f"{context.int8_folder} holds no int8 model that was judged for these weights and this torch")
    if made:
        context.note_agreement(made[1])
    return made[0] if made else None


def _rows_in(inputs: Inputs, weights: Sequence[torch.Tensor]) -> int:
    own = set(map(id, weights))
    return samples_in([each for each in inputs if id(each) not in own])


class _Int8Model:
    def __init__(self, folder: Path, module: fx.GraphModule, weights: Sequence[torch.Tensor]) -> None:
        self._module, self._folder = module, folder / cache.key(_code_of(module), weights)

    def stored(self) -> tuple[Kept, Agreement] | None:
        if not (self._folder / AGREEMENT_FILE).exists():
            return None
        agreement: Agreement = decode((self._folder / AGREEMENT_FILE).read_bytes())
        if agreement.model != self._name_of(self._folder):
            raise Refusal(f"the int8 model in {self._folder} is damaged")
        return Kept(self._folder), agreement

    def make(
        self, task: str, batches: Sequence[tuple[Inputs, int]], build: Callable[[list[Inputs], Kept], Program]
    ) -> tuple[Program, Agreement] | None:
        """Each batch comes with its number of rows. None if they are too few to judge by. Raises `WrongAnswer`."""
        calibration, held_out = _split(batches)
        if sum(rows for _, rows in held_out) < FEWEST_INPUTS:
            return None
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder.parent) as scratch:
            draft, most_lost = Path(scratch, "draft"), (1 - REQUIRED[task]) * _AIM.get(task, _USUAL_AIM)
            draft.mkdir()
            program = build(calibration, Kept(draft, (expected_by_row, task, most_lost)))
            got = torch.cat([_answer(program.run(inputs, {})) for inputs, _ in held_out])
            want = torch.cat([_answer(self._module.forward(*inputs)) for inputs, _ in held_out])
            agreement = replace(agreement_of(task, got, want), model=self._name_of(draft))
            if not agreement.value >= REQUIRED[task]:
                raise WrongAnswer(agreement.shortfall())
            (draft / AGREEMENT_FILE).write_bytes(agreement.encode())
            shutil.rmtree(self._folder, ignore_errors=True)
            draft.rename(self._folder)
        cache.make_room(self._folder.parent.parent)
        return program, agreement

    def _name_of(self, folder: Path) -> str:
        return f"{self._folder.name}-{checksum_of(folder, but=AGREEMENT_FILE)}"


def _split(batches: Sequence[tuple[Inputs, int]]) -> tuple[list[Inputs], list[tuple[Inputs, int]]]:
    """A quarter of the rows, from all along the batches, calibrates. The others are held out."""
    total = sum(rows for _, rows in batches)
    share = min(1 / 4, _MOST_CALIBRATED / max(1, total))
    calibration: list[Inputs] = []
    held_out: list[tuple[Inputs, int]] = []
    seen = taken = 0
    for inputs, rows in batches:
        if taken <= share * seen:
            calibration.append(inputs)
            taken += rows
        elif seen - taken < _MOST_JUDGED:
            held_out.append((inputs, rows))
        seen += rows
    return calibration, held_out


def _answer(results: Sequence[Any]) -> Any:
    return next(each for each in results if each.numel())


def _code_of(module: fx.GraphModule) -> list[str]:
    """Its operators and how they are joined, without the names that Dynamo gives in one process and not another."""
    places = {node: index for index, node in enumerate(module.graph.nodes)}
    return [
        repr((getattr(node.target, "__name__", node.target), fx.node.map_arg((node.args, node.kwargs), places.get)))
        for node in places
        if node.op != "placeholder"
    ]
