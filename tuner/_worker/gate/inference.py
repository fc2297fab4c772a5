"""Judges inference on inputs of every shape at hand, among them some that the backend has not seen."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch.nn import Module

from tuner._runtime.backends.support.calls import PLAIN, Call, leaves
from tuner._runtime.base import judge
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.outputs import comparable, holds_fractions, real, worst_error
from tuner._worker.gate import probes


def by_kind(calls: Sequence[Call]) -> list[list[Call]]:
    """Groups the calls that differ only in their tensors' contents."""
    groups: dict[Any, list[Call]] = {}
    for call in calls:
        groups.setdefault((tuple(call.kwargs), *map(_kind_of, leaves(call))), []).append(call)
    return list(groups.values())


def _kind_of(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, None if leaf.is_nested else leaf.shape
    return leaf if isinstance(leaf, PLAIN) else type(leaf)


class OutputGate:
    """Create it before the model is changed."""

    def __init__(self, model: Callable[..., Any], unseen: Sequence[Call], seen: Sequence[Call]) -> None:
        """The backend is prepared or calibrated on `seen`, so those count only through shuffled copies."""
        self._model = model
        answered = [(call, self._outputs(call)) for group in by_kind(unseen) for call in group[:2]]
        # Of each kind: the inputs whose outputs must be close, and one more that they must only follow.
        self._groups: list[tuple[list[tuple[Call, list[Any]]], list[tuple[Call, list[Any]]]]] = []
        for group in by_kind([*unseen, *seen]):
            close = [(call, outputs) for call, outputs in answered if any(call is each for each in group)]
            close += self._made_up(probes.shuffled(group[0]))
            close = close or [(group[0], self._outputs(group[0]))]
            self._groups.append((close, self._made_up(probes.scaled(group[0]))))
        if not any(isinstance(leaf, torch.Tensor) for leaf in self._groups[0][0][0][1]):
            raise TypeError(
                "the model returns no tensor to compare with fp32's; give the Workload an accuracy function"
            )

    def error(self, tolerance: Tolerance) -> float:
        worst = 0.0
        for close, other in self._groups:
            got = [self._outputs(call) for call, _ in close + other]
            want = [outputs for _, outputs in close + other]
            errors = [worst_error(ours, theirs, tolerance) for ours, theirs in zip(got[: len(close)], want)]
            worst = judge.require_within(max(worst, *errors), tolerance, "its outputs")
            for ours, theirs in zip(zip(*got), zip(*want)):
                if all(map(holds_fractions, (*ours, *theirs))) and len({each.shape for each in (*ours, *theirs)}) == 1:
                    rows = [real(torch.stack(each)).reshape(len(each), -1) for each in (ours, theirs)]
                    judge.require_to_follow(rows[0], rows[1], "its outputs")
        return worst

    def _made_up(self, call: Call) -> list[tuple[Call, list[Any]]]:
        # The model may refuse a made-up input, in any way.
        with contextlib.suppress(Exception):
            return [(call, self._outputs(call))]
        return []

    def _outputs(self, call: Call) -> list[Any]:
        torch.manual_seed(0)
        with torch.no_grad():
            return comparable(call.copied().on(self._model))


class AccuracyGate:
    """The user's own score, in place of the outputs' distance."""

    def __init__(self, model: Module, accuracy: Callable[[Module], float]) -> None:
        self._model, self._accuracy = model, accuracy
        self._expected = self._score()

    def error(self, tolerance: Tolerance) -> float:
        loss = (self._expected - self._score()) / (abs(self._expected) or 1)
        return judge.require_within(loss, tolerance, "its accuracy")

    def _score(self) -> float:
        modes = [(module, module.training) for module in self._model.modules() if hasattr(module, "training")]
        torch.manual_seed(0)
        self._model.eval()
        try:
            with torch.no_grad():
                return float(self._accuracy(self._model))
        finally:
            for module, training in modes:
                module.training = training
