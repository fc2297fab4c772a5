"""int8 with torch's own kernels."""

from __future__ import annotations

import inspect
import warnings

import torch
from torch.nn import Module

from tuner._backends.interface import Source
from tuner._backends.support.twin import in_dtype, twin_of


def in_precision(source: Source) -> Module:
    return _quantized(source) if source.dtype == "int8" else in_dtype(source.model, source.dtype, live=source.live)


def _quantized(source: Source) -> Module:
    """Calibrated int8 where torch.fx can follow the model; otherwise int8 linear layers that scale at each call."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.ao import quantization
        from torch.ao.quantization import quantize_fx

        engine = "x86" if "x86" in torch.backends.quantized.supported_engines else "qnnpack"
        torch.backends.quantized.engine = engine
        try:
            model, example = twin_of(source.model, torch.clone), source.example
            positional = inspect.signature(model.forward).bind(*example.args, **example.kwargs).args
            observed = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(engine), positional)
            for call in source.calibration or [example]:
                call.copied().on(observed)
            converted: Module = quantize_fx.convert_fx(observed)
            example.copied().on(converted)
        # Symbolic tracing runs the user's code on proxies, which can fail with any error.
        except Exception:
            per_channel = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
            converted = quantization.quantize_dynamic(source.model, per_channel, inplace=True)
    return converted.eval()
