"""Turns one form of call into OpenVINO models. It runs in the converter's process, on a copy of the model."""

from __future__ import annotations

import functools
import importlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from tuner._runtime.backends import openvino
from tuner._runtime.backends.support.layers import REDUCED
from tuner._runtime.backends.support.openvino_int8 import with_int8_weights
from tuner._runtime.backends.support.rewrites import OPENVINO, rewrite
from tuner._runtime.backends.support.shown import require_shown
from tuner._runtime.backends.support.uses import arguments_of
from tuner._runtime.base.imports import hidden
from tuner._runtime.fast_path.decoding.step import ENCODED, FEATURES_MASK, Form, Step, dimensions_of, in_torch
from tuner._runtime.fast_path.operators import mentions_infinity

MODEL, ACROSS, FACTS = "model.xml", "across.xml", "facts.json"
# torch would take a size of 1 for fixed, and two equal sizes for one.
_EXAMPLE = {"rows": 2, "new": 3, "past": 5, "all": 8, "source": 7}
# Code that branches on a length is followed up to this one.
_LONGEST = 1 << 20
# Halving a smaller weight saves nothing that could be measured.
_LARGE_WEIGHT = 1 << 12


class _Exported(Module):
    def __init__(self, model: Module, form: Form) -> None:
        super().__init__()
        self.model, self._form = model, form

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        names = self._form.names
        step = Step(self._form, dict(zip(names, inputs)), {}, list(inputs[len(names) :]), [])
        _, results, grown = in_torch(self.model, step)
        output = results.output
        if FEATURES_MASK in names:
            # OpenVINO drops an input that nothing reads, and Whisper does not read this one. The term is zero.
            output = output + step.tensors[FEATURES_MASK].float().min().clamp(max=0)
        return (output,) if results.added is None else (output, results.added, *grown, *results.across)


class _Widening(Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def convert(job: dict[str, Any], folder: Path) -> None:
    model, form = job["model"].float(), job["form"]
    # An encoder takes as long as its arithmetic does.
    if form.cache_name:
        _narrow_weights(model)
    _mask_without_vmap()
    with torch.no_grad():
        inputs, free = _example(model, form)
        program = torch.export.export(_Exported(model, form), inputs, dynamic_shapes={"inputs": free}, strict=False)
    given = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if any(isinstance(tensor.shape[dim], int) for tensor, dims in zip(given, free) for dim in dims):
        raise ValueError("its code holds only for one size of batch or one length")
    _spell_out(program.graph)
    require_shown(program.graph)
    rewrite(program.graph, OPENVINO, skipped=_attention_with_finite_masks(program.graph))
    ov = openvino.load()
    with hidden("openvino_telemetry"):
        converted = ov.convert_model(program)
        shapes = [[-1 if dim in dims else n for dim, n in enumerate(x.shape)] for x, dims in zip(inputs, free)]
        converted.reshape(dict(enumerate(map(ov.PartialShape, shapes))))
        models = _with_state(converted, form) if form.cache_name else {MODEL: converted}
        for name, each in models.items():
            ov.save_model(each, folder / name, compress_to_fp16=False)
        openvino.try_on_one_thread(folder / MODEL)
    (folder / FACTS).write_text(json.dumps({"longest": _longest(given[0].shape[0].node.shape_env)}))


def narrow_to_int8(job: dict[str, Any], folder: Path) -> None:
    """Makes a copy of converted models, in which the one that runs for each token has int8 weights."""
    shutil.copy(job["exact"] / FACTS, folder)
    for file in job["exact"].glob(f"{Path(ACROSS).stem}.*"):
        shutil.copy(file, folder)
    with_int8_weights(job["exact"] / MODEL, folder / MODEL, job["left"])


def _attention_with_finite_masks(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """The model is given no mask of numbers, so -inf can only be in one if its code says so. T5's have none."""
    if any(map(mentions_infinity, graph.nodes)):
        return []
    nodes = graph.find_nodes(op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default)
    masks = {node: arguments_of(node.target, node.args, node.kwargs)["attn_mask"] for node in nodes}
    return [node for node, mask in masks.items() if mask is not None and mask.meta["val"].is_floating_point()]


def _mask_without_vmap() -> None:
    """transformers 4 makes its masks with vmap, which cannot be exported, and has another way for that."""
    if sys.modules["transformers"].__version__.startswith("4."):
        masks = sys.modules["transformers.masking_utils"]
        plain = importlib.import_module("transformers.integrations.executorch").sdpa_mask_without_vmap
        vars(masks)["sdpa_mask"] = functools.partial(_always_made, plain)
        masks.ALL_MASK_ATTENTION_FUNCTIONS.register("sdpa", masks.sdpa_mask)


def _always_made(make: Any, **options: Any) -> Any:
    return make(**{**options, "allow_is_causal_skip": False, "allow_torch_fix": False})


def _spell_out(graph: torch.fx.Graph) -> None:
    """OpenVINO takes neither a slice's default arguments, nor the empty vector that a new cache is joined to."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        parts: Any = node.args[0]
        is_joined = any(each.meta["val"].dim() > 1 for each in parts)
        node.update_arg(0, [each for each in parts if each.meta["val"].dim() > 1 or not is_joined])
    defaults = (None, 0, 0, sys.maxsize)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor):
        if not node.kwargs:
            node.args = (*node.args, *defaults[len(node.args) :])


def _example(model: Module, form: Form) -> tuple[tuple[Tensor, ...], tuple[dict[int, Any], ...]]:
    """The inputs, with the cache's last, and the free dimensions of each."""

    def tensors(sizes: dict[str, int]) -> dict[str, Tensor]:
        made = {}
        for name, dtype, fixed in form.tensors:
            shape = [*(sizes[each] for each in dimensions_of(name, form.names)), *fixed]
            made[name] = torch.ones(shape, dtype=torch.float32 if dtype.is_floating_point else dtype)
        return made

    auto = torch.export.Dim.AUTO
    free = [dict.fromkeys(range(len(dimensions_of(name, form.names))), auto) for name in form.names]
    if not form.cache_name:
        return tuple(tensors({**_EXAMPLE, "all": _EXAMPLE["new"]}).values()), tuple(free)
    first = tensors({**_EXAMPLE, "new": _EXAMPLE["past"], "all": _EXAMPLE["past"]})
    past = [each.clone() for each in in_torch(model, Step(form, first, {}, [], []))[2]]
    return (*tensors(_EXAMPLE).values(), *past), (*free, *({0: auto, 2: auto} for _ in past))


def _longest(shapes: Any) -> int:
    """The greatest power of two by which the example's sizes can grow before its code would take another branch."""
    example = getattr(shapes, "backed_var_to_val", None) or shapes.var_to_val
    conditions, factor = {guard.expr for guard in shapes.guards}, 1
    while factor < _LONGEST:
        sizes = {symbol: 2 * factor * size for symbol, size in example.items()}
        if not all(each.xreplace(sizes) for each in conditions):
            break
        factor *= 2
    return factor * min(_EXAMPLE.values())


def _with_state(model: Any, form: Form) -> dict[str, Any]:
    """OpenVINO fuses attention with a cache that is the model's own state, and that is reordered for beams."""
    ov, ops, variables = openvino.load(), openvino.load("openvino.opset13"), openvino.load("openvino.op.util")
    models = {ACROSS: _for_the_encoders_outputs(model.clone(), form)} if ENCODED in form.names else {}
    given, pasts, grown, across = _ends_of(model, form)
    beams, writes, handed = ops.parameter([-1], ov.Type.i32), [], []
    for index, (past, result) in enumerate(zip(pasts, grown)):
        info = variables.VariableInfo()
        info.data_shape, info.data_type, info.variable_id = past.get_partial_shape(), ov.Type.f32, str(index)
        variable = variables.Variable(info)
        state = ops.read_value(_empty(past, beams), variable)
        past.output(0).replace(ops.gather(state, beams, ops.constant(0, ov.Type.i64)).output(0))
        writes.append(ops.assign(result.input_value(0).get_node(), variable))
    for result in across:
        source = result.input_value(0)
        handed.append(ops.parameter(source.get_partial_shape(), ov.Type.f32))
        for reader in source.get_target_inputs():
            reader.replace_source_output(handed[-1].output(0))
    stepping = ov.Model(results=model.get_results()[:2], sinks=writes, parameters=[*given, *handed, beams])
    return {**models, MODEL: stepping}


def _for_the_encoders_outputs(model: Any, form: Form) -> Any:
    """The part that makes keys and values of the encoder's outputs, which runs only once for a text."""
    ov = openvino.load()
    given, pasts, _, across = _ends_of(model, form)
    beams = openvino.load("openvino.opset13").parameter([-1], ov.Type.i32)
    # It may take the number of rows from any input.
    for past in pasts:
        past.output(0).replace(_empty(past, beams).output(0))
    return ov.Model(across, [*given, beams])


def _ends_of(model: Any, form: Form) -> tuple[list[Any], ...]:
    """The call's inputs, the cache before and after it, and the keys and values of the encoder's outputs."""
    parameters, results = model.get_parameters(), model.get_results()
    given, pasts = parameters[: len(form.names)], parameters[len(form.names) :]
    return given, pasts, results[2 : 2 + len(pasts)], results[2 + len(pasts) :]


def _empty(past: Any, beams: Any) -> Any:
    ov, ops = openvino.load(), openvino.load("openvino.opset13")
    heads, width = (past.get_partial_shape()[dim].get_length() for dim in (1, 3))
    shape = ops.concat([ops.shape_of(beams), ops.constant([heads, 0, width], ov.Type.i64)], 0)
    return ops.broadcast(ops.constant(0.0, ov.Type.f32), shape)


def _narrow_weights(model: Module) -> None:
    """A token takes as long as reading the weights does. Those that fit 16 bits exactly are kept so."""
    for weight in model.parameters():
        if weight.dim() == 2 and weight.numel() >= _LARGE_WEIGHT:
            narrow = (weight.data.to(dtype) for dtype in REDUCED.values())
            weight.data = next((each for each in narrow if each.float().equal(weight)), weight.data)
    for module in list(model.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dtype in REDUCED.values():
                parametrize.register_parametrization(module, name, _Widening(), unsafe=True)
