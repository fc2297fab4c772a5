"""Keeps an int8 model with the agreement that it was judged to have, so that production runs that very model."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Callable, TypeVar

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support import cache
from tuner._runtime.base.agreement import AGREEMENT_FILE, FEWEST_INPUTS, LABELS, REQUIRED, WORDS, Agreement
from tuner._runtime.base.folders import cache_folder, checksum_of
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.messages import decode
from tuner._runtime.fast_path.context import Context

T = TypeVar("T")
# More inputs change the ranges no further, and each costs time at every layer that is tried in floating point.
_MOST_CALIBRATED = 128
_MOST_JUDGED = 1024
# Layers are chosen to lose no more than this share of what may be lost, since other inputs will lose more or less.
_AIM = {LABELS: 0.6, WORDS: 0.6}
_USUAL_AIM = 0.9


def most_lost(task: str) -> float:
    """Of the agreement, on the inputs that the layers are chosen by."""
    return (1 - REQUIRED[task]) * _AIM.get(task, _USUAL_AIM)


def split(batches: Sequence[tuple[T, int]]) -> tuple[list[T], list[T]] | None:
    """A quarter of the rows, from all along the batches, calibrates. The others are held out, if they are enough."""
    total = sum(rows for _, rows in batches)
    share = min(1 / 4, _MOST_CALIBRATED / max(1, total))
    calibration, held_out = [], []
    seen = taken = 0
    for batch, rows in batches:
        if taken <= share * seen:
            calibration.append(batch)
            taken += rows
        elif seen - taken < _MOST_JUDGED:
            held_out.append(batch)
        seen += rows
    return (calibration, held_out) if seen - taken >= FEWEST_INPUTS else None


def newly_judged(context: Context, key: str, make: Callable[[Path], tuple[T, Agreement] | None]) -> T | None:
    """`make` fills an empty folder and judges what it has made, unless its inputs are too few. Raises `WrongAnswer`."""
    assert context.int8_folder
    began, folder = time.monotonic(), context.int8_folder / key
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        if (made := make(draft)) is None:
            return None
        model, agreement = made
        if not agreement.value >= REQUIRED[agreement.task]:
            raise WrongAnswer(agreement.shortfall())
        agreement = replace(agreement, model=_name_of(key, draft))
        (draft / AGREEMENT_FILE).write_bytes(agreement.encode())
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    cache.make_room(folder.parent.parent)
    context.note_agreement(agreement)
    # The model travels with the export, so no start of the program pays for making it.
    context.prepare_seconds -= time.monotonic() - began
    return model


def judged_earlier(context: Context, key: str, load: Callable[[Path], T]) -> T | None:
    """None if the study has judged no such model. An export without one raises `Refusal`."""
    assert context.int8_folder
    folder = context.int8_folder / key
    if not (folder / AGREEMENT_FILE).exists():
        # A study's own folder lies in the cache. Any other is an export.
        if Path(cache_folder()) not in folder.parents:
            raise Refusal(f"{folder.parent} holds no int8 model that was judged for these weights and this torch")
        return None
    agreement: Agreement = decode((folder / AGREEMENT_FILE).read_bytes())
    if agreement.model != _name_of(key, folder):
        raise Refusal(f"the int8 model in {folder} is damaged")
    model = load(folder)
    context.note_agreement(agreement)
    return model


def _name_of(key: str, folder: Path) -> str:
    return f"{key}-{checksum_of(folder, but=AGREEMENT_FILE)}"
