"""Traces and freezes a model with TorchScript.

A trace follows only the branches and loop counts that the example took. So each tensor that the model's Python reads
becomes one more output of the graph, and a call whose values differ from the example's is out of the graph's scope.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from tuner._backends.interface import OutOfScope, Refusal, Runner, Source
from tuner._backends.support.flat import Flat, GraphRunner

_READ_VALUE = {"__int__", "__index__", "__float__", "__complex__", "item", "tolist"}
_READ_TRUTH = {"__bool__", "is_nonzero"}
_READ_LENGTH = {"__len__", "__iter__"}
# What these give cannot be told from one small tensor.
_READ_ALL = {"numpy", "__array__", "__dlpack__", "equal", "allclose", "__contains__", "data_ptr"}
_MAKE_CONSTANT = {"tensor", "as_tensor", "new_tensor"}


class _Reads(TorchFunctionMode):
    """Notes each tensor whose value leaves the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READ_ALL:
            raise Refusal(f"its Python reads a tensor with {name}, which a trace would take for a constant")
        read = []
        if name in _READ_VALUE:
            read = [args[0]]
        elif name in _READ_TRUTH:
            read = [args[0] != 0]
        elif name in _READ_LENGTH:
            read = [args[0].size(0)]
        elif name in _MAKE_CONSTANT:
            data = args[name == "new_tensor" :][:1]
            read = [x for x in torch.utils._pytree.tree_leaves(data) if isinstance(x, torch.Tensor)]
        self.values += [tensor.reshape(-1).double() for tensor in read]
        return func(*args, **(kwargs or {}))


class _WithReads(Module):
    def __init__(self, flat: Flat) -> None:
        super().__init__()
        self.flat, self.training = flat, False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _Reads() as reads:
            outputs = self.flat(*tensors)
        self.read = torch.cat(reads.values) if reads.values else None
        return (*outputs, *([] if self.read is None else [self.read]))


def traced(model: Module, source: Source, *, onednn_layout: bool = False) -> Runner:
    flat = Flat(model, source.example)
    recorded = _WithReads(flat)
    if source.dtype in ("bf16", "fp16"):
        # The casts are in the trace already, and the JIT's own pass would add them again.
        torch._C._jit_set_autocast_mode(False)  # type: ignore[attr-defined]
    with warnings.catch_warnings():
        # TorchScript is deprecated, and the tracer warns of each read that is checked here.
        warnings.simplefilter("ignore")
        frozen = torch.jit.freeze(torch.jit.trace(recorded, flat.inputs(), check_trace=False))
        if onednn_layout:
            frozen = torch.jit.optimize_for_inference(frozen)
    assumed = recorded.read

    def graph(tensors: Sequence[torch.Tensor]) -> Any:
        try:
            outputs = frozen(*tensors)
        except RuntimeError as error:
            raise OutOfScope from error
        if assumed is not None and not outputs[-1].equal(assumed):
            raise OutOfScope
        # Freezing can fold an output into a constant, which the caller might then write to.
        return [output.clone() for output in outputs]

    return GraphRunner(flat, graph)
