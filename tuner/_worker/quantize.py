"""int8 inference."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from tuner._backends.tensors import as_call, call


def quantize(model: Module, example: Any, calibration: Iterable[Any]) -> Module:
    """Calibrated int8 where torch.fx can follow the model; otherwise int8 linear layers that scale at each call."""
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    engine = "x86" if "x86" in torch.backends.quantized.supported_engines else "qnnpack"
    torch.backends.quantized.engine = engine
    args, kwargs = as_call(example)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            positional = inspect.signature(model.forward).bind(*args, **kwargs).args
            observed = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(engine), positional)
            for batch in list(calibration) or [example]:
                call(observed, batch)
            converted: Module = quantize_fx.convert_fx(observed)
            call(converted, example)
        # Symbolic tracing runs the user's code on proxies, which can fail with any error.
        except Exception:
            per_channel = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
            converted = quantization.quantize_dynamic(model, per_channel, inplace=True)
    return converted.eval()
