"""The accuracy gate: the prepared model against the same model in plain fp32."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch
from torch.nn import Module

from tuner._worker.api import Workload
from tuner._worker.prepare import evaluating
from tuner._worker.tensors import call, tensors_in


class AccuracyGate:
    """Create it before the model is prepared, since that changes the model in place."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.measure = "outputs" if workload.accuracy is None else "accuracy"
        with contextlib.ExitStack() as stack:
            if "ONEDNN_DEFAULT_FPMATH_MODE" in os.environ:
                # The math mode would lower the reference's precision too.
                stack.enter_context(torch.backends.mkldnn.flags(enabled=False))
            self._expected = self._evaluate(workload.model)

    def error(self, model: Module) -> float:
        """The relative loss of the user's accuracy, or the worst relative L2 distance of an output."""
        actual = self._evaluate(model)
        if self.measure == "accuracy":
            return float((self._expected - actual) / (abs(self._expected) or 1))
        if [tensor.shape for tensor in actual] != [tensor.shape for tensor in self._expected]:
            return float("inf")
        distances = [(got - want).norm() / want.norm().clamp(min=1e-30) for got, want in zip(actual, self._expected)]
        return float(torch.stack(distances).max())

    def _evaluate(self, model: Module) -> Any:
        torch.manual_seed(0)
        with evaluating(model):
            if self._workload.accuracy is not None:
                return float(self._workload.accuracy(model))
            outputs = [tensor.double() for tensor in tensors_in(call(model, self._workload.inputs))]
        if not outputs:
            raise TypeError(
                "the model returns no tensor to compare with fp32's; give the Workload an accuracy function"
            )
        return outputs
