"""Gives an exported graph other forms of the operators that a runtime computes differently from torch."""

from __future__ import annotations

import array
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from tuner._runtime.backends.support.uses import arguments_of, is_operator, name_of, values_of

OPENVINO, ONNXRUNTIME = "openvino", "onnxruntime"
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
# More than any size, and exact in fp32.
_LARGE = 1 << 22
F = TypeVar("F", bound=Callable[..., Tensor])


@dataclass(frozen=True)
class _Rewrite:
    # It takes the operator's first argument, and the others by their names in the schema.
    form: Callable[..., Tensor]
    runtime: str | None
    applies: Callable[[fx.Node], bool]


REWRITES: dict[str, _Rewrite] = {}


def rewrite(graph: fx.Graph, runtime: str, skipped: Sequence[fx.Node] = ()) -> None:
    """Changes the graph in place. Its operators must be in the table, since a form covers only what that allows."""
    # Layers share their mask, which is then worked on once.
    made: dict[Any, fx.Node] = {}
    for node in list(filter(is_operator, graph.nodes)):
        target: Any = node.target
        found = REWRITES.get(name_of(target))
        if found and found.runtime in (None, runtime) and node not in skipped and found.applies(node):
            _replace(node, found.form, made)
        if target._schema.is_mutable:
            made.clear()
    _spell_out_sizes(graph)
    _pool_without_indices(graph)
    assert graph.owning_module
    graph.owning_module.recompile()


def _replace(node: fx.Node, form: Callable[..., Tensor], made: dict[Any, fx.Node]) -> None:
    """The node stays, as a view or a write of the form's result, since the program's signature may name it."""
    graph, sources = node.graph, node.all_input_nodes
    target: Any = node.target

    def compute(*values: Any) -> Tensor:
        given = fx.node.map_arg((node.args, node.kwargs), dict(zip(sources, values)).__getitem__)
        (_, first), *others = arguments_of(target, *given).items()
        return form(first, **dict(others))

    with node.meta["val"].fake_mode, torch.no_grad():
        traced = make_fx(compute, pre_dispatch=True)(*values_of(sources)).graph
    traced.eliminate_dead_code()
    *steps, output = traced.nodes
    copies = dict(zip(steps, sources))
    # What follows from the first argument may be written to later, and so is not shared.
    own = {steps[0]}
    with graph.inserting_before(node):
        for step in steps[len(sources) :]:
            key = step.target, fx.node.map_arg((step.args, step.kwargs), copies.__getitem__)
            if not own.isdisjoint(step.all_input_nodes):
                own.add(step)
            if step in own or key not in made:
                made[key] = graph.node_copy(step, copies.__getitem__)
                made[key].meta = {**node.meta, "val": step.meta["val"]}
            copies[step] = made[key]
    if target._schema.is_mutable:
        node.target, node.args = torch.ops.aten.copy_.default, (node.args[0], copies[output.args[0]])
    else:
        node.target, node.args = torch.ops.aten.alias.default, (copies[output.args[0]],)
    node.kwargs = {}


def _pool_without_indices(graph: fx.Graph) -> None:
    """torch 2.8 cannot export an adaptive maximum to ONNX. The table allows only that of a whole picture."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.adaptive_max_pool2d.default):
        for user in list(node.users):
            if user.args[1] == 0:
                user.target, user.args = torch.ops.aten.amax.default, (node.args[0], [2, 3], True)
            else:
                graph.erase_node(user)
        graph.erase_node(node)


def _spell_out_sizes(graph: fx.Graph) -> None:
    """OpenVINO has no remainder and no sum of several sizes, and rounds a negative quotient towards zero."""
    proxy: Any = fx.Proxy
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            args: Any = fx.node.map_arg(node.args, proxy)
            if node.target is torch.sym_sum:
                result = functools.reduce(operator.add, args[0] if len(args) == 1 else args)
            elif node.target is operator.mod:
                result = args[0] - _quotient(*args) * args[1]
            elif node.target is operator.floordiv:
                result = _quotient(*args)
            else:
                continue
        result.node.meta = node.meta
        node.replace_all_uses_with(result.node)
        graph.erase_node(node)


def _quotient(size: Any, divisor: Any) -> Any:
    # It imports sympy, which a start that converts nothing is spared.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if statically_known_true(values_of(getattr(size, "node", size)) >= 0):
        return size // divisor
    extra = _LARGE // divisor
    return (size + extra * divisor) // divisor - extra


def _instead_of(
    *names: str, on: str | None = None, when: Callable[[fx.Node], bool] = lambda node: True
) -> Callable[[F], F]:
    def register(form: F) -> F:
        REWRITES.update(dict.fromkeys(names, _Rewrite(form, on, when)))
        return form

    return register


def _given(node: fx.Node) -> dict[str, Any]:
    return arguments_of(node.target, *values_of((node.args, node.kwargs)))


# The runtimes lose the small results of these, mostly as the difference of two numbers near 1.


@_instead_of("expm1")
def _expm1(x: Tensor) -> Tensor:
    return (x * 0.5).tanh() * (x.exp() + 1)


@_instead_of("log1p")
def _log1p(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.03, x * (x + 6) / (x * 4 + 6), (x + 1).log())


@_instead_of("elu")
def _elu(x: Tensor, alpha: float, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x, _expm1(x * input_scale) * alpha) * scale


@_instead_of("selu")
def _selu(x: Tensor) -> Tensor:
    return _elu(x, 1.6732632423543772, 1.0507009873554805)


@_instead_of("celu")
def _celu(x: Tensor, alpha: float) -> Tensor:
    return _elu(x, alpha, 1, 1 / alpha)


@_instead_of("softplus")
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, x, _log1p((x * beta).exp()) / beta)


@_instead_of("log_sigmoid")
def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0.0) - _log1p((-x.abs()).exp())


@_instead_of("mish", on=OPENVINO)
def _mish(x: Tensor) -> Tensor:
    power = x.clamp(max=20.0).exp()
    grown = power * (power + 2)
    return x * (grown / (grown + 2))


@_instead_of("sigmoid", on=ONNXRUNTIME)
def _sigmoid(x: Tensor) -> Tensor:
    return ((-x).exp() + 1).reciprocal()


@_instead_of("silu", on=ONNXRUNTIME)
def _silu(x: Tensor) -> Tensor:
    return x / ((-x).exp() + 1)


@_instead_of("glu", on=ONNXRUNTIME)
def _glu(x: Tensor, dim: int) -> Tensor:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * _sigmoid(x.narrow(dim, half, half))


@_instead_of("logsumexp", on=ONNXRUNTIME)
def _logsumexp(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    """ONNX Runtime takes 0 for the greatest number of a row that starts with -inf, and the others then vanish."""
    greatest = x.amax(dim, keepdim=True)
    return (x - greatest).exp().sum(dim, keepdim).log() + x.amax(dim, keepdim)


def _numbers_before(node: fx.Node, depth: int) -> list[float]:
    own = [each for each in node.args if isinstance(each, float)]
    return own + [n for each in node.all_input_nodes if depth for n in _numbers_before(each, depth - 1)]


def _is_in_gelu(erf: fx.Node) -> bool:
    """There torch loses the small results as well, and OpenVINO has a faster kernel for the whole."""
    is_scaled = any(math.isclose(max(n, 1 / n), math.sqrt(2), rel_tol=1e-6) for n in _numbers_before(erf, 1) if n)
    return is_scaled and all(user.target is torch.ops.aten.add.Tensor and user.args[1] == 1 for user in erf.users)


@_instead_of("erf", on=OPENVINO, when=lambda node: not _is_in_gelu(node))
def _erf(x: Tensor) -> Tensor:
    square = x * x
    series = x * (((square * (-1 / 42) + 1 / 10) * square - 1 / 3) * square + 1)
    return torch.where(square < 0.06, series * (2 / math.sqrt(math.pi)), x.erf())


# The converters' patterns take a number for one that is only near it.


def _is_nearly_in_gelu(tanh: fx.Node) -> bool:
    numbers = _numbers_before(tanh, 4)
    return any(1e-6 < abs(n / own - 1) < 0.03 for n in numbers for own in (math.sqrt(2 / math.pi), 0.044715))


@_instead_of("tanh", on=OPENVINO, when=_is_nearly_in_gelu)
def _tanh(x: Tensor) -> Tensor:
    return x.clamp(-20.0, 20.0).tanh()


def _may_look_idle(node: fx.Node, idle: float) -> bool:
    """onnxscript drops the addition of a scalar such as 1e-9, and a factor such as 1.000001."""
    return node.meta["val"].dtype is torch.float32 and any(
        (isinstance(each, float) and 0 < abs(each - idle) < 2e-5) or (isinstance(each, Tensor) and not each.dim())
        for each in values_of(node.args[:2])
    )


def _on_vectors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def form(x: Tensor, other: Any, **options: Any) -> Tensor:
        other = other if isinstance(other, Tensor) else torch.full((), other, dtype=torch.float32)
        result = function(*(each if each.dim() else each.unsqueeze(0) for each in (x, other)), **options)
        return result if x.dim() or other.dim() else result.squeeze(0)

    return form


for _name, _idle in {"add": 0, "sub": 0, "mul": 1, "div": 1}.items():
    _instead_of(_name, on=ONNXRUNTIME, when=functools.partial(_may_look_idle, idle=_idle))(
        _on_vectors(getattr(torch, _name))
    )


# The runtimes round a mean of equal numbers, and a norm magnifies that. Less one of its numbers, such a row is zero.


def _less_first(x: Tensor, dims: Sequence[int]) -> Tensor:
    first = x
    for dim in dims:
        first = first.narrow(dim, 0, 1)
    return x - first


@_instead_of("layer_norm", on=OPENVINO)
def _layer_norm(x: Tensor, normalized_shape: list[int], weight: Any, bias: Any, eps: float, **_: Any) -> Tensor:
    return functional.layer_norm(_less_first(x, range(-len(normalized_shape), 0)), normalized_shape, weight, bias, eps)


@_instead_of("group_norm")
def _group_norm(x: Tensor, num_groups: int, weight: Any, bias: Any, eps: float, **_: Any) -> Tensor:
    groups = _less_first(x.reshape(x.shape[0], num_groups, -1), [2])
    return functional.group_norm(groups.reshape(x.shape), num_groups, weight, bias, eps)


@_instead_of("instance_norm")
def _instance_norm(x: Tensor, weight: Any, bias: Any, eps: float, **_: Any) -> Tensor:
    return functional.instance_norm(_less_first(x, range(2, x.dim())), weight=weight, bias=bias, eps=eps)


@_instead_of("var")
def _var(x: Tensor, dim: Any = None, unbiased: bool = True, correction: Any = None, keepdim: bool = False) -> Tensor:
    dims = list(dim or range(x.dim()))
    near = _less_first(x, dims)
    centred = near - near.mean(dims, keepdim=True)
    if correction is None:
        correction = 1 if unbiased else 0
    count: Tensor = _number(math.prod(x.shape[each] for each in dims)) - correction
    return (centred * centred).sum(dims, keepdim) / count.relu()


@_instead_of("std")
def _std(x: Tensor, **options: Any) -> Tensor:
    return _var(x, **options).sqrt()


def _number(size: Any) -> Tensor:
    return torch.full((), size, dtype=torch.float32)


def _is_masked_or_headless(node: fx.Node) -> bool:
    return _given(node)["attn_mask"] is not None or _given(node)["query"].dim() == 3


@_instead_of("scaled_dot_product_attention", when=_is_masked_or_headless)
def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, **options: Any) -> Tensor:
    """Where it may look at nothing, torch gives zeros, and the runtimes give a mean or NaN."""
    # ONNX has attention only in four dimensions.
    if query.dim() == 3:
        return _attention(query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0), attn_mask, **options).squeeze(0)
    if attn_mask is None:
        return functional.scaled_dot_product_attention(query, key, value, **options)
    if attn_mask.dtype is torch.bool:
        sees = attn_mask.float().amax(-1, keepdim=True)
        mask = torch.where(attn_mask, 0.0, torch.finfo(torch.float32).min)
    else:
        sees = (attn_mask >= torch.finfo(torch.float32).min).float().amax(-1, keepdim=True)
        mask = torch.where(sees > 0, attn_mask, 0.0)
    return functional.scaled_dot_product_attention(query, key, value, mask, **options) * sees


def _is_resized_unevenly(node: fx.Node) -> bool:
    given = _given(node)
    return any(new / old not in (1, 2, 4, 8) for old, new in zip(given["input"].shape[2:], given["output_size"] or ()))


@_instead_of("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", when=_is_resized_unevenly)
def _nearest(x: Tensor, output_size: list[int], scale_factors: None) -> Tensor:
    """torch rounds the ratio of the sizes to fp32 and multiplies by it. The runtimes divide by its inverse."""
    for dim, size in reversed(list(enumerate(output_size, 2))):
        (ratio,) = array.array("f", [x.shape[dim] / size])
        places = (torch.arange(size).float() * ratio).floor().clamp(max=x.shape[dim] - 1.0)
        x = x.index_select(dim, places.long())
    return x


def _has_uneven_windows(node: fx.Node) -> bool:
    pairs = zip(reversed(_given(node)["self"].shape), reversed(_given(node)["output_size"]))
    return not all(
        isinstance(new, int) and (new == 1 or (isinstance(old, int) and not old % new)) for old, new in pairs
    )


@_instead_of("adaptive_avg_pool2d", when=_has_uneven_windows)
def _adaptive_avg_pool(x: Tensor, output_size: list[int]) -> Tensor:
    """The converters may keep the windows of the example's size."""
    for size in reversed(output_size):
        old, new = _number(x.shape[-1]), _number(size)
        places, windows = torch.arange(x.shape[-1]).float().unsqueeze(1), torch.arange(size).float()
        inside = (((places + 1) * new > windows * old) & (places * new < (windows + 1) * old)).float()
        x = (x @ inside / inside.sum(0)).transpose(-1, -2)
    return x


@_instead_of("avg_pool2d", on=OPENVINO, when=lambda node: _given(node)["ceil_mode"])
def _avg_pool(x: Tensor, count_include_pad: bool, **options: Any) -> Tensor:
    """OpenVINO would count what lies past the edge as padding. The table allows no real padding that counts."""
    return functional.avg_pool2d(x, count_include_pad=False, **options)


def _may_be_tied(node: fx.Node) -> bool:
    others = [each for each in node.graph.nodes if is_operator(each) and name_of(each.target) in _CONVOLUTIONS]
    return any(str(_given(each)["weight"].shape) == str(_given(node)["weight"].shape) for each in others)


@_instead_of("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", on=OPENVINO, when=_may_be_tied)
def _conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """OpenVINO would pack weights that a convolution has too in only one layout. A spare channel sets them apart."""
    convolve = getattr(torch, f"conv_transpose{weight.dim() - 2}d")
    wider: Tensor = convolve(x, torch.cat([weight, weight[:, :1]], 1), **options)
    result: Tensor = wider.unflatten(1, (options["groups"], -1))[:, :, :-1].flatten(1, 2)
    return result if bias is None else result + bias.view(-1, *[1] * (weight.dim() - 2))


# The converters fail on these.


@_instead_of("squeeze")
def _squeeze(x: Tensor, dim: Any = None) -> Tensor:
    return x.view(x.squeeze().shape if dim is None else x.squeeze(dim).shape)


@_instead_of("clamp", "clip", on=ONNXRUNTIME)
def _clamp(x: Tensor, **bounds: Any) -> Tensor:
    is_real = x.is_floating_point()
    return x.clamp(**{side: float(n) if is_real and isinstance(n, int) else n for side, n in bounds.items()})
