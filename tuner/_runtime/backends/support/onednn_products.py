"""A linear layer whose weights go on changing, with all three of its products in oneDNN.

torch gives fp32 products to MKL, which runs at about half of oneDNN's speed on AMD's Zen 4 and 5.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from tuner._runtime.backends.interface import Refusal


def operators() -> Any:
    # They are private to torch.
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        raise Refusal("this torch has no oneDNN operators for packed weights")
    return torch.ops.mkldnn


def use_in(piece: fx.GraphModule) -> None:
    for node in piece.graph.find_nodes(op="call_function", target=functional.linear):
        node.target = linear
    for node in piece.graph.find_nodes(op="call_function", target=torch.addmm):
        if not node.kwargs:
            node.target = transposed_linear
    piece.recompile()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It leaves to torch whatever is not an ordinary layer in fp32. torch already runs 16 bits in oneDNN."""
    is_plain = weight.dim() == 2 and input.dim() > 1 and (bias is None or bias.shape == weight.shape[:1])
    is_fp32 = all(each is None or each.dtype is torch.float32 for each in (input, weight, bias))
    if not (is_plain and is_fp32 and input.numel() and weight.numel()) or torch.is_autocast_enabled("cpu"):
        return functional.linear(input, weight, bias)
    outputs: Tensor = _Linear.apply(input, weight, bias)  # type: ignore[no-untyped-call]
    return outputs


def transposed_linear(bias: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """As GPT-2's layers are."""
    return linear(rows, weight.t(), bias)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`. torch takes a gradient that is differentiated again, or is one of many."""
    if torch.is_grad_enabled() or any(map(_is_mapped, (rows, weight))):
        return functional.linear(rows, weight, bias)
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.contiguous()
    own = None if bias is None else bias.contiguous()
    outputs: Tensor = operators()._linear_pointwise.default(rows, weight, own, "none", [], "")
    return outputs


def _is_mapped(tensor: Tensor) -> bool:
    return not torch._C._has_storage(tensor)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_input, for_weight, _ = context.needs_input_grad
        # Only what torch would keep, since the model may write to the rest.
        context.save_for_backward(input if for_weight else None, weight if for_input else None)
        # The model may write to the result, which autograd allows only if that is no view.
        return _product(input, weight, bias).detach()

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), rows = context.saved_tensors, slopes.reshape(-1, slopes.shape[-1])
        with torch.autocast("cpu", enabled=False):
            return (
                None if weight is None else _product(slopes, weight.t()),
                None if input is None else _product(rows.t(), input.reshape(-1, input.shape[-1]).t()),
                rows.sum(0) if context.needs_input_grad[2] else None,
            )
