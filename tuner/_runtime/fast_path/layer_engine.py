"""The engine that swaps the kernel of one stock layer, which is pure, and so can be audited without a graph."""

from __future__ import annotations

import copy
import time
import weakref
from collections.abc import Hashable
from typing import Any, Callable

import torch
from torch import Tensor, nn

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support import onednn_products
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
_FORWARDS: dict[type, Any] = {cls: cls.forward for cls in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}


def layers_worth_swapping(model: nn.Module) -> list[Any]:
    """The linear ones, and convolutions of 16 bits. A convolution in fp32 gains only within a graph."""
    modules: list[Any] = list(model.modules())
    layers = [each for each in modules if type(each) is nn.Linear or _is_transposed(each)]
    total = sum(layer.weight.numel() for layer in layers)
    convolutions = [each for each in modules if type(each) in _FORWARDS and type(each) is not nn.Linear]
    narrow = [each for each in convolutions if each.weight.dtype in REDUCED.values()]
    return [layer for layer in layers if layer.weight.numel() >= _LEAST_SHARE * total] + narrow


def _is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer with its weight transposed."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _few_rows(tensor: Tensor) -> Tensor:
    rows = tensor.detach().reshape(-1, tensor.shape[-1])
    return rows[:: max(1, len(rows) // _COMPARED_ROWS)]


def _in_fp32(layer: Any) -> Any:
    """A stock layer with its weight, and with a copy of its bias."""
    weight = layer.weight.t().contiguous() if _is_transposed(layer) else layer.weight
    wide: Any = nn.Linear(1, 1, device="meta") if _is_transposed(layer) else copy.copy(layer)
    bias = None if layer.bias is None else layer.bias.detach().float().clone()
    wide._parameters = {"weight": weight.detach().float(), "bias": bias}
    return wide


def _own_kernel(layer: Any, example: Tensor) -> Any:
    return layer.forward


class LayerEngine(Engine[Tensor]):
    def __init__(self, layer: nn.Module, context: Context) -> None:
        self._layer: Any = weakref.ref(layer)
        self._context = context
        self._forward: Any = _FORWARDS.get(type(layer), type(layer).forward)
        self._is_linear = type(layer) is nn.Linear or _is_transposed(layer)
        self._packed: tuple[Watch, Callable[[Tensor], Tensor]] | None = None
        self._preparations = Preparations()
        self._dtypes = (torch.float32, *(REDUCED.values() if context.options.widens else ()))
        self._audit = Audit(
            context.tolerance,
            is_scheduled=context.schedules_audits,
            free_seconds=_FREE_SECONDS,
            on_first=context.note_first_audit,
        )

    def take(self, call: Call) -> Tensor | None:
        layer = self._layer()
        if call.kwargs or len(call.args) != 1 or torch.is_autocast_enabled("cpu"):
            return None
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            return None
        rows, is_stock = call.args[0], type(layer).forward is self._forward and "weight" in layer._parameters
        if not is_stock or type(rows) is not Tensor or torch.overrides.has_torch_function_unary(rows):
            return None
        if self._is_live() and not self._can_train(rows):
            return None
        has_its_dtype = rows.dtype in self._dtypes and rows.dtype is layer.weight.dtype
        return rows if has_its_dtype and is_ordinary(rows) and rows.dim() > 1 and rows.numel() > 0 else None

    def form_of(self, work: Tensor) -> Hashable:
        return None

    def prepare(self, work: Tensor) -> None:
        context, weights = self._context, self._weights()
        if self._is_live() or (self._packed and not self._packed[0].changed(weights)):
            return
        self._packed = None
        self._preparations.begin()
        if not all(is_ordinary(each) and each.dtype is work.dtype for each in weights):
            raise Refusal("its weights are not dense tensors of one dtype on the CPU")
        kernel = (context.backend.prepare_layer or _own_kernel)(_in_fp32(self._layer()), work)
        example = _few_rows(work) if self._is_linear else work
        self._audit.accepts([kernel(example.float())], [self._exact(example)])
        self._packed = Watch(weights), kernel
        context.note_dtype(work.dtype)

    def run(self, work: Tensor) -> Any:
        began, kernel = time.perf_counter(), self._kernel()
        is_wide = work.dtype is torch.float32
        outputs = kernel(work if is_wide else work.float())
        seconds = time.perf_counter() - began
        if self._audit.is_due():
            self._audit.compare(lambda: ([_few_rows(outputs)], [self._reference(work)]), seconds)
        heap.note_shape(work.shape[:-1])
        self._audit.count(seconds)
        self._context.note_use(self)
        if self._is_linear:
            return outputs if is_wide else outputs.to(work.dtype)
        return outputs.to(work.dtype, memory_format=self._format_for(work))

    def drop(self, form: Hashable) -> None:
        self._packed = None

    def _is_live(self) -> bool:
        """Whether the weights go on changing, or gradients must reach them."""
        return self._context.trains or torch.is_grad_enabled()

    def _can_train(self, rows: Tensor) -> bool:
        layer, has_kernels = self._layer(), self._context.backend.prepare_layer is not None
        is_plain = all(map(is_ordinary, self._weights())) and not (layer._backward_hooks or layer._backward_pre_hooks)
        return has_kernels and self._is_linear and rows.dtype is torch.float32 and is_plain

    def _kernel(self) -> Callable[[Tensor], Tensor]:
        layer, packed = self._layer(), self._packed
        if self._is_live():
            self._packed, weight = None, layer.weight.t() if _is_transposed(layer) else layer.weight
            return lambda rows: onednn_products.linear(rows, weight, layer.bias)
        if packed is None or packed[0].changed(self._weights()):
            raise Unprepared
        return packed[1]

    def _weights(self) -> list[Tensor]:
        return [each for each in self._layer()._parameters.values() if each is not None]

    def _format_for(self, work: Tensor) -> torch.memory_format:
        """As torch gives a convolution's outputs."""
        last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(work.dim())
        given = work, self._layer().weight
        if last and any(each.is_contiguous(memory_format=last) and not each.is_contiguous() for each in given):
            return last
        return torch.contiguous_format

    def _reference(self, work: Tensor) -> Tensor:
        """It takes as long as the original does."""
        with torch.no_grad():
            own = self._forward(self._layer(), work)
            if work.dtype is torch.float32:
                return _few_rows(own)
            return self._exact(_few_rows(work)) if self._is_linear else _few_rows(self._exact(work))

    def _exact(self, work: Tensor) -> Any:
        """A higher precision is judged against fp32, and not against the layer's own."""
        if work.dtype is torch.float32:
            return self._forward(self._layer(), work)
        return _in_fp32(self._layer()).forward(work.float())
