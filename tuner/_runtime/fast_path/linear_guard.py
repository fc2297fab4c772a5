"""Swaps the kernel of one stock linear layer, which is pure, and so can be audited without a graph."""

from __future__ import annotations

import time
from typing import Any, Callable

import torch
from torch.nn import Module

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import is_ordinary
from tuner._runtime.backends.support.layers import REDUCED
from tuner._runtime.backends.support.signals import is_from_signal_handler
from tuner._runtime.fast_path import heap
from tuner._runtime.fast_path.audit import Audit
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.stand_in import StandIn
from tuner._runtime.fast_path.weights import MOST_PREPARATIONS, Watch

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


class LinearGuard(StandIn):
    def __init__(self, layer: Module, context: Context, model_name: str) -> None:
        super().__init__(layer, context)
        self._forward = type(layer).forward if _is_transposed(layer) else _LINEAR_FORWARD
        self._packed: tuple[Watch, Callable[[torch.Tensor], torch.Tensor], Audit] | None = None
        self._preparations, self._is_off = 0, False
        self._dtypes = (torch.float32, *(REDUCED.values() if context.options.widens else ()))
        self._name = f"a linear layer of {model_name}"

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer = self._host()
        if self._is_off or kwargs or len(args) != 1 or not self._can_serve(layer, args[0]):
            return self._original(args, kwargs)
        try:
            return self._serve(layer, args[0])
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            problem = error.with_traceback(None)
        outputs = self._original(args, kwargs)
        self._is_off, self._packed = True, None
        self._report(problem)
        return outputs

    def _can_serve(self, layer: Any, rows: Any) -> bool:
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or self._must_step_aside():
            return False
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            return False
        is_stock = type(layer).forward is self._forward and "weight" in layer._parameters
        if not is_stock or type(rows) is not torch.Tensor or torch.overrides.has_torch_function_unary(rows):
            return False
        has_its_dtype = rows.dtype in self._dtypes and rows.dtype is layer.weight.dtype
        return has_its_dtype and is_ordinary(rows) and rows.dim() > 1 and rows.numel() > 0

    def _serve(self, layer: Any, rows: torch.Tensor) -> Any:
        began = time.perf_counter()
        weights, packed = [each for each in layer._parameters.values() if each is not None], self._packed
        is_new = packed is None or packed[0].changed(weights)
        if packed is None or is_new:
            packed, began = self._prepare(layer, weights, rows), time.perf_counter()
        _, kernel, audit = packed
        is_wide = rows.dtype is torch.float32
        outputs = kernel(rows if is_wide else rows.float())
        seconds = time.perf_counter() - began
        if is_new:
            audit.accepts([_few_rows(outputs)], [self._exact(layer, _few_rows(rows))])
        elif audit.is_due():
            expected = self._forward(layer, rows)
            original = time.perf_counter() - began - seconds
            audit.accepts(
                [_few_rows(outputs)], [_few_rows(expected) if is_wide else self._exact(layer, _few_rows(rows))]
            )
            audit.note_times(seconds, original, time.perf_counter() - began - seconds)
        heap.note_shape(rows.shape[:-1])
        audit.count(seconds)
        self._context.note_use(kernel)
        return outputs if is_wide else outputs.to(rows.dtype)

    def _exact(self, layer: Any, rows: torch.Tensor) -> Any:
        """A higher precision is judged against fp32, and not against the layer's own."""
        if rows.dtype is torch.float32:
            return self._forward(layer, rows)
        return torch.nn.functional.linear(rows.float(), *_in_fp32(layer))

    def _prepare(self, layer: Any, weights: list[Any], rows: torch.Tensor) -> tuple[Watch, Any, Audit]:
        context, began = self._context, time.monotonic()
        self._preparations += 1
        if self._preparations > MOST_PREPARATIONS:
            raise Refusal("its weights keep changing")
        if not all(is_ordinary(each) and each.dtype is rows.dtype for each in weights):
            raise Refusal("its weights are not dense tensors of one dtype on the CPU")
        with context.setting_up():
            prepare = context.backend.prepare_linear or _plain_linear
            kernel = prepare(*_in_fp32(layer), rows.numel() // rows.shape[-1])
            audit = Audit(context.tolerance, is_scheduled=context.schedules_audits, free_seconds=_FREE_SECONDS)
            self._packed = Watch(weights), kernel, audit
        context.prepare_seconds += time.monotonic() - began
        context.note_dtype(rows.dtype)
        return self._packed
