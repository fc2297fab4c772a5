"""One use of an operator, as plain data. It is the same whether a rehearsal saw it or an export wrote it down."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

# They say where a result lies, or what training would do, and change none of its numbers.
_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "copy", "implicit"}
_IMMATERIAL = _PLACEMENT | {"cudnn_enable", "cudnn_enabled", "padding_idx", "scale_grad_by_freq", "sparse"}
# An export writes these where torch itself runs the others.
_SAME = {"to.dtype_layout": "to.dtype", "to.device": "to.dtype", "lift_fresh_copy": "lift_fresh", "detach_": "detach"}
_KINDS = {torch.int32: "int", torch.int64: "int", torch.bfloat16: "half", torch.float16: "half"}


@dataclass(frozen=True)
class Operand:
    dtype: torch.dtype
    # A size that varies is a formula.
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Use:
    # Such as "add.Tensor", also where it is done in place.
    overload: str
    # By their names in the schema, with defaults filled in and an `Operand` for each tensor.
    arguments: dict[str, Any]
    # The optional arguments that differ from their defaults, and the tensors that are not fp32, as in "mask:bool".
    options: frozenset[str]
    results: list[Operand]

    @property
    def name(self) -> str:
        return self.overload.partition(".")[0]

    @property
    def operands(self) -> list[Operand]:
        return _operands(list(self.arguments.values()))


def use_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, sizes: Mapping[int, Any]) -> Use:
    """`sizes` has, by a tensor's id, the shape that it has in all calls."""
    arguments = {name: _plain(value, sizes) for name, value in arguments_of(operator, args, kwargs).items()}
    overload = f"{name_of(operator)}.{operator.__name__.partition('.')[2]}".removesuffix(".default")
    optional = [each for each in operator._schema.arguments if each.has_default_value()]
    options = {each.name for each in optional if arguments[each.name] != each.default_value} - _IMMATERIAL
    for name, value in arguments.items():
        for dtype in {each.dtype for each in _operands(value)} - {torch.float32}:
            options.add(f"{name}:{_KINDS.get(dtype) or str(dtype).removeprefix('torch.')}")
    return Use(_SAME.get(overload, overload), arguments, frozenset(options), _operands(_plain(result, sizes)))


def exported_uses(graph: fx.Graph) -> list[Use]:
    return [
        use_of(node.target, values_of(node.args), values_of(node.kwargs), node.meta.get("val"), {})
        for node in graph.nodes
        if is_operator(node)
    ]


def is_operator(node: fx.Node) -> bool:
    """The other nodes of an exported graph compute with sizes, or take one of several results."""
    return hasattr(node.target, "overloadpacket")


def values_of(arguments: Any) -> Any:
    """With the export's stand-in for each node's value."""
    return fx.node.map_arg(arguments, lambda node: node.meta["val"])


def name_of(operator: Any) -> str:
    name: str = operator.overloadpacket.__name__
    if operator.namespace != "aten":
        return f"{operator.namespace}::{name}"
    # A change of a tensor's shape in place is an operator of its own.
    return name.strip("_") if name.endswith("_") and torch.Tag.inplace_view not in operator.tags else name


def arguments_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


def _plain(value: Any, sizes: Mapping[int, Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return Operand(value.dtype, tuple(_plain(sizes.get(id(value), value.shape), {})))
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return int(value) if value.node.expr.is_Integer else str(value)
    return [_plain(each, sizes) for each in value] if isinstance(value, (list, tuple)) else value


def _operands(value: Any) -> list[Operand]:
    if isinstance(value, list):
        return [operand for each in value for operand in _operands(each)]
    return [value] if isinstance(value, Operand) else []
