"""Quantises an OpenVINO model through NNCF, and leaves its most sensitive layers in floating point."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from tuner._runtime.backends import openvino
from tuner._runtime.base.linux import cpu_flags

# The shares of the layers that are left in floating point, in turn, until the answers agree. NNCF's own search takes
# one layer at a time, needs ten times as long, and keeps corrections that no longer fit once a layer is put back.
LEFT = (0, 0.25, 0.5, 0.75)
_WEIGHTED = ("MatMul", "Convolution", "GroupConvolution")
_RANKING_BATCHES = 8


def saturates() -> bool:
    """Without VNNI, an x86 CPU adds pairs of 8-bit products in 16 bits, where weights of the full range overflow."""
    flags = cpu_flags()
    return "sse" in flags and "vnni" not in flags


def quantized(model: Any, calibration: list[Any], aim: Any) -> Any:
    """`aim` is as in `Kept`. Without one, every layer is quantised."""
    batches = [[tensor.contiguous().numpy() for tensor in batch] for batch in calibration]
    if aim is None:
        return _with_ranges(model, batches, None)
    score_rows, task, most_lost = aim
    want, layers = _answers(model, batches), _most_sensitive_first(model, batches[:_RANKING_BATCHES])
    tried = []
    for count in sorted({round(share * len(layers)) for share in LEFT}):
        candidate = _with_ranges(model, batches, layers[:count])
        tried.append((1 - float(score_rows(task, _answers(candidate, batches), want).mean()), count, candidate))
        if tried[-1][0] <= most_lost:
            break
    return min(tried)[2]


def with_int8_weights(source: Path, target: Path, left: float) -> None:
    """Only the weights get eight bits, which needs no calibration. The share `left` of them stays as it is."""
    nncf, model = openvino.load("nncf"), openvino.core().read_model(source)
    layers = [(op.get_friendly_name(), each) for op in model.get_ordered_ops() if (each := _weight_of(op)) is not None]
    room, names = left * sum(weight.numel() for _, weight in layers), []
    # The last layer's error goes straight into the choice of a token. Elsewhere one range serves a whole row.
    for name, weight in [*layers[-1:], *sorted(layers[:-1], key=lambda layer: -_peak_over_usual(layer[1]))]:
        if room > 0:
            names.append(name)
            room -= weight.numel()
    ignored = nncf.IgnoredScope(names=names, validate=False)
    compressed = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM, ignored_scope=ignored)
    openvino.load().save_model(compressed, target, compress_to_fp16=False)


def _weight_of(op: Any) -> torch.Tensor | None:
    """Of a linear layer."""
    source = op.input_value(1).get_node() if op.get_type_name() == "MatMul" else op
    while source.get_type_name() in ("Convert", "Transpose"):
        source = source.input_value(0).get_node()
    if source is op or source.get_type_name() != "Constant":
        return None
    numbers = torch.from_numpy(source.data)
    # NumPy has no bf16, so OpenVINO hands those bits over as fp16.
    return numbers.view(torch.bfloat16) if source.get_element_type().get_type_name() == "bf16" else numbers


def _peak_over_usual(weight: torch.Tensor) -> float:
    sizes = weight.float().abs()
    return float(sizes.amax(-1).mean() / sizes.mean())


def _with_ranges(model: Any, batches: list[Any], left: list[str] | None) -> Any:
    nncf = openvino.load("nncf")
    has_attention = any(op.get_type_name() in ("ScaledDotProductAttention", "MVN") for op in model.get_ops())
    overflow_fix = nncf.OverflowFix.ENABLE if saturates() else None
    # Attention has no weights, so it gains little, and it loses much.
    ignored = nncf.IgnoredScope(
        names=left or [], types=["ScaledDotProductAttention"] * (left is not None), validate=False
    )
    return nncf.quantize(
        model,
        nncf.Dataset(batches),
        subset_size=len(batches),
        model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
        ignored_scope=ignored,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=overflow_fix, disable_bias_correction=has_attention and left is not None
        ),
    )


def _most_sensitive_first(model: Any, batches: list[Any]) -> list[str]:
    """The layers' names. One range serves all of a layer's input, so it suffers as its peak exceeds its usual size."""
    probed = model.clone()
    layers = [op for op in probed.get_ordered_ops() if op.get_type_name() in _WEIGHTED]
    probed.add_outputs([op.input_value(0) for op in layers])
    places = [probed.get_result_index(op.input_value(0)) for op in layers]
    peaks, sizes, compiled = torch.zeros(len(layers)), torch.zeros(len(layers)), _compiled(probed)
    for batch in batches:
        seen = compiled(batch)
        inputs = [torch.from_numpy(seen[place]).abs() for place in places]
        peaks = peaks.maximum(torch.stack([each.max() for each in inputs]))
        sizes += torch.stack([each.mean() for each in inputs])
    return [layers[index].get_friendly_name() for index in (peaks / sizes).argsort(descending=True, stable=True)]


def _answers(model: Any, batches: list[Any]) -> torch.Tensor:
    """Any output of a single number only shows that the others are finite."""
    compiled = _compiled(model)
    return torch.cat([torch.from_numpy([x for x in compiled(batch).values() if x.ndim][-1]) for batch in batches])


def _compiled(model: Any) -> Any:
    return openvino.core().compile_model(model, "CPU", openvino.properties("int8"))
