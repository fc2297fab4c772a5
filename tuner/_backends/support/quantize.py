"""int8 with torch's own kernels."""

from __future__ import annotations

import torch
from torch.nn import Module

from tuner._backends.interface import Source
from tuner._backends.support.layers import allow_any_layout, in_dtype
from tuner._backends.support.sandbox import Sandbox


def in_precision(source: Source) -> Module:
    if source.dtype != "int8":
        return in_dtype(source.piece, source.dtype)
    allow_any_layout(source.piece)
    # The quantiser makes layers, which draw their first weights.
    with Sandbox():
        return _quantized(source)


def _quantized(source: Source) -> Module:
    """Convolutions need calibrated ranges. A model without any gets linear layers that scale at each call."""
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    engine = "x86" if "x86" in torch.backends.quantized.supported_engines else "qnnpack"
    torch.backends.quantized.engine = engine
    if not any(isinstance(layer, torch.nn.modules.conv._ConvNd) for layer in source.piece.modules()):
        per_channel = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
        converted: Module = quantization.quantize_dynamic(source.piece, per_channel, inplace=True)
        return converted.eval()
    observed = quantize_fx.prepare_fx(source.piece, quantization.get_default_qconfig_mapping(engine), source.example)
    for tensors in source.calibration or [source.example]:
        observed(*(tensor.clone() for tensor in tensors))
    return quantize_fx.convert_fx(observed).eval()
