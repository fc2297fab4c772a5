"""Judges inference on inputs of every shape at hand, among them some that the backend has not seen."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch.nn import Module

from tuner._backends.support.calls import Call
from tuner._worker.fast_path import distance, probes
from tuner._worker.fast_path.check import WrongAnswer
from tuner._worker.fast_path.kinds import kind_of


def by_kind(calls: Sequence[Call]) -> list[list[Call]]:
    groups: dict[Any, list[Call]] = {}
    for call in calls:
        shapes: list[torch.Size] = []
        groups.setdefault((kind_of(call, shapes), *shapes), []).append(call)
    return list(groups.values())


class OutputGate:
    """Create it before the model is changed."""

    def __init__(self, model: Callable[..., Any], unseen: Sequence[Call], seen: Sequence[Call]) -> None:
        """The backend is prepared or calibrated on `seen`, so those count only through shuffled copies."""
        self._model = model
        real = [(call, self._outputs(call)) for group in by_kind(unseen) for call in group[:2]]
        # Of each kind: the inputs whose outputs must be close, and one more that they must only follow.
        self._groups: list[tuple[list[tuple[Call, list[Any]]], list[tuple[Call, list[Any]]]]] = []
        for group in by_kind([*unseen, *seen]):
            close = [(call, outputs) for call, outputs in real if any(call is each for each in group)]
            close += self._made_up(probes.shuffled(group[0]))
            close = close or [(group[0], self._outputs(group[0]))]
            self._groups.append((close, self._made_up(probes.scaled(group[0]))))
        if not any(isinstance(leaf, torch.Tensor) for leaf in self._groups[0][0][0][1]):
            raise TypeError(
                "the model returns no tensor to compare with fp32's; give the Workload an accuracy function"
            )

    def error(self, tolerance: float) -> float:
        worst = 0.0
        for close, other in self._groups:
            got = [self._outputs(call) for call, _ in close + other]
            want = [outputs for _, outputs in close + other]
            worst = max(worst, *map(distance.error, got[: len(close)], want))
            if not worst <= tolerance:
                raise WrongAnswer(f"its outputs moved {worst:.2%} from fp32's, past the tolerance of {tolerance:.2%}")
            if not (missed := distance.variation_error(got, want)) <= distance.MOST_VARIATION_ERROR:
                raise WrongAnswer(f"its outputs miss {missed:.0%} of how fp32's differ between inputs")
        return worst

    def _made_up(self, call: Call) -> list[tuple[Call, list[Any]]]:
        # The model may refuse a made-up input, in any way.
        with contextlib.suppress(Exception):
            return [(call, self._outputs(call))]
        return []

    def _outputs(self, call: Call) -> list[Any]:
        torch.manual_seed(0)
        with torch.no_grad():
            return distance.comparable(call.copied().on(self._model))


class AccuracyGate:
    """The user's own score, in place of the outputs' distance."""

    def __init__(self, model: Module, accuracy: Callable[[Module], float]) -> None:
        self._model, self._accuracy = model, accuracy
        self._expected = self._score()

    def error(self, tolerance: float) -> float:
        loss = (self._expected - self._score()) / (abs(self._expected) or 1)
        if not loss <= tolerance:
            raise WrongAnswer(f"its accuracy moved {loss:.2%} from fp32's, past the tolerance of {tolerance:.2%}")
        return loss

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
