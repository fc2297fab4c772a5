"""The accuracy gate: the prepared model against the same model in plain fp32."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch
from torch.nn import Module

from tuner._backends.tensors import call, evaluating, tensors_in
from tuner._worker.api import Workload


def loss_of(workload: Workload, outputs: Any, targets: Any) -> torch.Tensor:
    assert workload.loss is not None
    return workload.loss(outputs) if targets is None else workload.loss(outputs, targets)


class AccuracyGate:
    """Create it before the model is prepared, since that changes the model in place."""

    def __init__(self, workload: Workload, *, training: bool) -> None:
        self._workload = workload
        self.measure = "accuracy" if workload.accuracy else "loss" if training else "outputs"
        with contextlib.ExitStack() as stack:
            if "ONEDNN_DEFAULT_FPMATH_MODE" in os.environ:
                # The math mode would lower the reference's precision too.
                stack.enter_context(torch.backends.mkldnn.flags(enabled=False))
            self._expected = self._evaluate(workload.model)

    def error(self, model: Module) -> float:
        """The relative loss of the user's accuracy, or the worst relative L2 distance of an output or the loss."""
        actual = self._evaluate(model)
        if self.measure == "accuracy":
            return float((self._expected - actual) / (abs(self._expected) or 1))
        if [tensor.shape for tensor in actual] != [tensor.shape for tensor in self._expected]:
            return float("inf")
        distances = [(got - want).norm() / want.norm().clamp(min=1e-30) for got, want in zip(actual, self._expected)]
        return float(torch.stack(distances).max())

    def _evaluate(self, model: Module) -> Any:
        torch.manual_seed(0)
        workload = self._workload
        if workload.accuracy is not None:
            with evaluating(model):
                return float(workload.accuracy(model))
        # A model in training stays in that mode: its running statistics mean nothing yet.
        with torch.no_grad():
            result = call(model, workload.inputs)
            if self.measure == "loss":
                result = loss_of(workload, result, workload.targets)
        outputs = [tensor.double() for tensor in tensors_in(result)]
        if not outputs:
            raise TypeError(
                "the model returns no tensor to compare with fp32's; give the Workload an accuracy function"
            )
        return outputs
