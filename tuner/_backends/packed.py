"""Eager, with the weights of linear and convolution layers laid out for oneDNN once."""

from __future__ import annotations

from typing import Any

from tuner._backends.interface import Backend, Refusal, Runner, Source


def _prepare(source: Source) -> Runner:
    import torch

    from tuner._backends.support.twin import in_dtype, is_plain, own_modules

    # These operators are private to torch.
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        raise Refusal("this torch has no oneDNN operators for packed weights")
    model = in_dtype(source.model, source.dtype, live=False)
    for module in own_modules(model):
        if is_plain(module, torch.nn.Linear):
            module.forward = _linear(module)
        elif is_plain(module, torch.nn.Conv2d) and _is_ordinary(module):
            module.forward = _convolution(module)
    return model


def _is_ordinary(convolution: Any) -> bool:
    """Subclasses change `_conv_forward` to pad or to standardise the weight."""
    import torch

    is_stock = type(convolution)._conv_forward is torch.nn.Conv2d._conv_forward
    return is_stock and convolution.padding_mode == "zeros" and not isinstance(convolution.padding, str)


def _linear(module: Any) -> Runner:
    import torch

    weight, bias, dtype = module.weight, module.bias, module.weight.dtype
    multiply, packed = torch.ops.mkldnn._linear_pointwise.default, None

    def forward(input: torch.Tensor) -> Any:
        nonlocal packed
        if input.dim() < 2 or not input.numel():
            return torch.nn.functional.linear(input, weight, bias)
        if packed is None:
            # The best layout depends on how many rows there are.
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, input.numel() // input.shape[-1])
        return multiply(input if input.dtype is dtype else input.to(dtype), packed, bias, "none", [], "")

    return forward


def _convolution(module: Any) -> Runner:
    import torch

    weight, bias, dtype = module.weight, module.bias, module.weight.dtype
    geometry = module.padding, module.stride, module.dilation, module.groups
    convolve, stock, packed = torch.ops.mkldnn._convolution_pointwise.default, module._conv_forward, None

    def forward(input: torch.Tensor) -> Any:
        nonlocal packed
        if input.dim() != 4 or not input.numel():
            return stock(input, weight, bias)
        if packed is None:
            packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input.shape)
        return convolve(input.to(dtype, memory_format=torch.channels_last), packed, bias, *geometry, "none", [], "")

    return forward


BACKEND = Backend(
    "packed",
    _prepare,
    lambda observed: observed.ran("mkldnn::_linear_pointwise", "mkldnn::_convolution_pointwise"),
    chooses_memory_format=True,
    packs_weights=True,
)
