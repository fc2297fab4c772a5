"""Eager, with the weights of linear and convolution layers laid out for oneDNN once.

In training the weights change, so the linear layers only get oneDNN's kernels.
"""

from __future__ import annotations

from typing import Any

from tuner._runtime.backends.interface import Backend, Runner, Source


def _prepare(source: Source) -> Runner:
    import torch

    from tuner._runtime.backends.support import onednn_products
    from tuner._runtime.backends.support.layers import allow_any_layout, in_dtype, use_channels_last

    if source.live:
        use_channels_last(source.piece)
        onednn_products.use_in(source.piece)
        return in_dtype(source.piece, source.dtype)
    allow_any_layout(source.piece)
    piece = in_dtype(source.piece, source.dtype)
    layers: list[Any] = list(piece.modules())
    for layer in layers:
        if type(layer) in (torch.nn.Linear, torch.nn.Conv2d) and layer.weight.dtype != torch.float64:
            layer.forward = _at_first_call(layer)
    return piece


def _at_first_call(layer: Any) -> Runner:
    """The best layout depends on the input's size. The weight in its plain layout is then of no more use."""

    def forward(input: Any) -> Any:
        layer.forward = _packed(layer, input)
        del layer.weight
        return layer.forward(input)

    return forward


def _packed(layer: Any, example: Any) -> Runner:
    return _linear(layer, example) if layer.weight.dim() == 2 else _convolution(layer, example)


def _linear(layer: Any, example: Any) -> Runner:
    from tuner._runtime.backends.support.onednn_products import operators

    multiply, bias, dtype = operators()._linear_pointwise.default, layer.bias, layer.weight.dtype
    packed = operators()._reorder_linear_weight(layer.weight, example.numel() // example.shape[-1])

    def forward(input: Any) -> Any:
        return multiply(input if input.dtype is dtype else input.to(dtype), packed, bias, "none", [], "")

    return forward


def _convolution(layer: Any, example: Any) -> Runner:
    import torch

    from tuner._runtime.backends.support.onednn_products import operators

    weight, bias, dtype = layer.weight, layer.bias, layer.weight.dtype
    geometry = layer.padding, layer.stride, layer.dilation, layer.groups
    if (weight.dim(), example.dim(), layer.padding_mode) != (4, 4, "zeros") or isinstance(layer.padding, str):
        return lambda input: layer._conv_forward(input, weight, bias)
    convolve = operators()._convolution_pointwise.default
    packed = operators()._reorder_convolution_weight(weight, *geometry, example.shape)

    def forward(input: Any) -> Any:
        return convolve(input.to(dtype, memory_format=torch.channels_last), packed, bias, *geometry, "none", [], "")

    return forward


BACKEND = Backend(
    "packed",
    _prepare,
    lambda observed: observed.ran("mkldnn::_linear_pointwise", "mkldnn::_convolution_pointwise"),
    trains=True,
    prepare_layer=_packed,
    has_streams=True,
    chooses_memory_format=True,
    packs_weights=True,
)
