"""int8 with torch's own kernels."""

from __future__ import annotations

import re
from typing import Any
from unittest import mock

import torch
from torch.nn import Module

from tuner._runtime.backends.interface import Source
from tuner._runtime.backends.support.layers import allow_any_layout, in_dtype
from tuner._runtime.backends.support.sandbox import Sandbox


def in_precision(source: Source) -> Module:
    if source.dtype != "int8":
        return in_dtype(source.piece, source.dtype)
    allow_any_layout(source.piece)
    # The quantiser makes layers, which draw their first weights.
    with Sandbox():
        return _quantized(source)


def _own_graph(tracer: Any, piece: Any) -> Any:
    """A piece is a graph already. Tracing it again would take over the calls of every thread's modules."""
    for node in piece.graph.nodes:
        is_layer = node.op == "call_module"
        scope = (node.target, type(piece.get_submodule(node.target))) if is_layer else ("", None)
        tracer.node_name_to_scope[node.name] = scope
    return piece.graph


def _quantized(source: Source) -> Module:
    """With calibrated ranges, except in a transformer, whose outliers need linear layers that scale at each call."""
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx
    from torch.ao.quantization.fx.tracer import QuantizationTracer

    engine = "x86" if "x86" in torch.backends.quantized.supported_engines else "qnnpack"
    torch.backends.quantized.engine = engine
    if any(re.search("attention|softmax", str(node.target)) for node in source.piece.graph.nodes):
        per_channel = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
        converted: Module = quantization.quantize_dynamic(source.piece, per_channel, inplace=True)
        return converted.eval()
    with mock.patch.object(QuantizationTracer, "trace", _own_graph):
        observed = quantize_fx.prepare_fx(
            source.piece, quantization.get_default_qconfig_mapping(engine), source.example
        )
    for tensors in source.calibration or [source.example]:
        observed(*(tensor.clone() for tensor in tensors))
    return quantize_fx.convert_fx(observed).eval()
