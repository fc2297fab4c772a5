"""Eager, with the weights of linear and convolution layers laid out for oneDNN once."""

from __future__ import annotations

from typing import Any, Callable

from tuner._runtime.backends.interface import Backend, Refusal, Runner, Source


def _prepare(source: Source) -> Runner:
    import torch

    from tuner._runtime.backends.support.layers import allow_any_layout, in_dtype

    allow_any_layout(source.piece)
    piece = in_dtype(source.piece, source.dtype)
    layers: list[Any] = list(piece.modules())
    for layer in layers:
        pack = {torch.nn.Linear: _packed_linear, torch.nn.Conv2d: _convolution}.get(type(layer))
        if pack and layer.weight.dtype != torch.float64:
            layer.forward = _at_first_call(layer, pack)
    return piece


def _at_first_call(layer: Any, pack: Callable[[Any, Any], Runner]) -> Runner:
    """The best layout depends on the input's size. The weight in its plain layout is then of no more use."""

    def forward(input: Any) -> Any:
        layer.forward = pack(layer, input)
        del layer.weight
        return layer.forward(input)

    return forward


def _operators() -> Any:
    import torch

    # They are private to torch.
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        raise Refusal("this torch has no oneDNN operators for packed weights")
    return torch.ops.mkldnn


def _packed_linear(layer: Any, example: Any) -> Runner:
    return _linear(layer.weight, layer.bias, example.numel() // example.shape[-1])


def _linear(weight: Any, bias: Any, rows: int) -> Runner:
    multiply, dtype = _operators()._linear_pointwise.default, weight.dtype
    packed = _operators()._reorder_linear_weight(weight, rows)

    def forward(input: Any) -> Any:
        return multiply(input if input.dtype is dtype else input.to(dtype), packed, bias, "none", [], "")

    return forward


def _convolution(layer: Any, example: Any) -> Runner:
    import torch

    weight, bias, dtype = layer.weight, layer.bias, layer.weight.dtype
    geometry = layer.padding, layer.stride, layer.dilation, layer.groups
    if example.dim() != 4 or isinstance(layer.padding, str):
        return lambda input: layer._conv_forward(input, weight, bias)
    convolve = _operators()._convolution_pointwise.default
    packed = _operators()._reorder_convolution_weight(weight, *geometry, example.shape)

    def forward(input: Any) -> Any:
        return convolve(input.to(dtype, memory_format=torch.channels_last), packed, bias, *geometry, "none", [], "")

    return forward


BACKEND = Backend(
    "packed",
    _prepare,
    lambda observed: observed.ran("mkldnn::_linear_pointwise", "mkldnn::_convolution_pointwise"),
    prepare_linear=_linear,
    chooses_memory_format=True,
    packs_weights=True,
)
