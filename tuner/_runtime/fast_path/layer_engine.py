"""The engine that swaps the kernel of one stock linear layer, which is pure, and so can be audited without a graph."""

from __future__ import annotations

import time
import weakref
from collections.abc import Hashable
from typing import Any, Callable

import torch
from torch.nn import Module

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import Call, is_ordinary
from tuner._runtime.backends.support.layers import REDUCED
from tuner._runtime.fast_path import heap
from tuner._runtime.fast_path.audit import Audit
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.engine import Engine, Unprepared
from tuner._runtime.fast_path.weights import Preparations, Watch

# A model has many layers, so each gets little time for its first audits, and compares only some of its rows.
_FREE_SECONDS = 0.002
_COMPARED_ROWS = 32
# A layer with less than this share of the weights, such as a classifier's last, gains less than its guard costs.
_LEAST_SHARE = 1e-4
_LINEAR_FORWARD = torch.nn.Linear.forward


def layers_worth_packing(model: Module) -> list[Any]:
    layers: list[Any] = [each for each in model.modules() if type(each) is torch.nn.Linear or _is_transposed(each)]
    total = sum(layer.weight.numel() for layer in layers)
    return [layer for layer in layers if layer.weight.numel() >= _LEAST_SHARE * total]


def _is_transposed(module: Module) -> bool:
    """GPT-2's Conv1D is a linear layer with its weight transposed."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _few_rows(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows[:: max(1, len(rows) // _COMPARED_ROWS)]


def _plain_linear(weight: torch.Tensor, bias: torch.Tensor | None, rows: int) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda given: torch.nn.functional.linear(given, weight, bias)


def _in_fp32(layer: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Its weight as a stock layer has it, and a copy of its bias."""
    weight = layer.weight.t().contiguous() if _is_transposed(layer) else layer.weight
    return weight.float(), None if layer.bias is None else layer.bias.float().clone()


class LayerEngine(Engine[torch.Tensor]):
    def __init__(self, layer: Module, context: Context) -> None:
        self._layer: Any = weakref.ref(layer)
        self._context = context
        self._forward = type(layer).forward if _is_transposed(layer) else _LINEAR_FORWARD
        self._packed: tuple[Watch, Callable[[torch.Tensor], torch.Tensor], Audit] | None = None
        self._preparations = Preparations()
        self._dtypes = (torch.float32, *(REDUCED.values() if context.options.widens else ()))

    def take(self, call: Call) -> torch.Tensor | None:
        layer = self._layer()
        if call.kwargs or len(call.args) != 1 or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return None
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            return None
        rows, is_stock = call.args[0], type(layer).forward is self._forward and "weight" in layer._parameters
        if not is_stock or type(rows) is not torch.Tensor or torch.overrides.has_torch_function_unary(rows):
            return None
        has_its_dtype = rows.dtype in self._dtypes and rows.dtype is layer.weight.dtype
        return rows if has_its_dtype and is_ordinary(rows) and rows.dim() > 1 and rows.numel() > 0 else None

    def form_of(self, work: torch.Tensor) -> Hashable:
        return None

    def prepare(self, work: torch.Tensor) -> None:
        context, weights = self._context, self._weights()
        if self._packed and not self._packed[0].changed(weights):
            return
        self._packed = None
        self._preparations.begin()
        if not all(is_ordinary(each) and each.dtype is work.dtype for each in weights):
            raise Refusal("its weights are not dense tensors of one dtype on the CPU")
        prepare = context.backend.prepare_linear or _plain_linear
        kernel = prepare(*_in_fp32(self._layer()), work.numel() // work.shape[-1])
        audit = Audit(
            context.tolerance,
            is_scheduled=context.schedules_audits,
            free_seconds=_FREE_SECONDS,
            on_first=context.note_first_audit,
        )
        rows = _few_rows(work)
        audit.accepts([kernel(rows.float())], [self._exact(rows)])
        self._packed = Watch(weights), kernel, audit
        context.note_dtype(work.dtype)

    def run(self, work: torch.Tensor) -> Any:
        began, packed = time.perf_counter(), self._packed
        if packed is None or packed[0].changed(self._weights()):
            raise Unprepared
        _, kernel, audit = packed
        is_wide = work.dtype is torch.float32
        outputs = kernel(work if is_wide else work.float())
        seconds = time.perf_counter() - began
        if audit.is_due():
            audit.compare(lambda: ([_few_rows(outputs)], [self._reference(work)]), seconds)
        heap.note_shape(work.shape[:-1])
        audit.count(seconds)
        self._context.note_use(kernel)
        return outputs if is_wide else outputs.to(work.dtype)

    def drop(self, form: Hashable) -> None:
        self._packed = None

    def _weights(self) -> list[torch.Tensor]:
        return [each for each in self._layer()._parameters.values() if each is not None]

    def _reference(self, rows: torch.Tensor) -> Any:
        """It takes as long as the original does."""
        own = self._forward(self._layer(), rows)
        return _few_rows(own) if rows.dtype is torch.float32 else self._exact(_few_rows(rows))

    def _exact(self, rows: torch.Tensor) -> Any:
        """A higher precision is judged against fp32, and not against the layer's own."""
        if rows.dtype is torch.float32:
            return self._forward(self._layer(), rows)
        return torch.nn.functional.linear(rows.float(), *_in_fp32(self._layer()))
