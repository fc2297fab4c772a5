"""A model's inputs and outputs, of any nesting and in any class."""

from __future__ import annotations

import copy
import enum
import types
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch

# Values that hold no tensor and cannot change.
PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size, range)
# They are passed around as they are, and what they hold is not data.
_NOT_DATA = (torch.nn.Module, type, types.FunctionType, types.MethodType, types.ModuleType)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, inputs: Any) -> Call:
        """The arguments that a batch stands for."""
        if hasattr(inputs, "keys"):
            return cls((), dict(inputs))
        return cls(tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {})

    def on(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def copied(self, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Call:
        """A model may write to its arguments, as a decoder does to its cache."""
        memo: dict[int, Any] = {}
        for leaf in leaves(self):
            if isinstance(leaf, torch.Tensor):
                memo[id(leaf)] = change(leaf.detach()).requires_grad_(leaf.requires_grad)
            elif isinstance(leaf, _NOT_DATA):
                memo[id(leaf)] = leaf
        return copy.deepcopy(self, memo)


def _attributes(value: Any) -> list[str]:
    if isinstance(value, _NOT_DATA):
        return []
    slots = [vars(cls).get("__slots__", ()) for cls in type(value).__mro__]
    names = [name for group in slots for name in ([group] if isinstance(group, str) else group)]
    return [*getattr(value, "__dict__", ()), *(name for name in names if name[:2] != "__" and hasattr(value, name))]


def leaves(value: Any, seen: tuple[int, ...] = ()) -> Iterator[Any]:
    """Tensors, plain values, and the objects that cannot be looked into."""
    if isinstance(value, (torch.Tensor, *PLAIN)):
        yield value
    elif id(value) not in seen:
        is_container = isinstance(value, (dict, list, tuple))
        items = list(value.values() if isinstance(value, dict) else value) if is_container else []
        held = set(map(id, items))
        items += [item for item in (getattr(value, name) for name in _attributes(value)) if id(item) not in held]
        if not items and not is_container and (isinstance(value, _NOT_DATA) or not hasattr(value, "__dict__")):
            yield value
        for item in items:
            yield from leaves(item, (*seen, id(value)))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def convert_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any, seen: tuple[int, ...] = ()) -> Any:
    """Containers and objects are changed in place, so that they keep their class. Only tuples are made anew."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, PLAIN) or id(value) in seen:
        return value
    seen = (*seen, id(value))
    if isinstance(value, tuple):
        items = [convert_tensors(function, item, seen) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, (dict, list)):
        for key, old in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := convert_tensors(function, old, seen)) is not old:
                value[key] = new
    for name in _attributes(value):
        old = getattr(value, name)
        if (new := convert_tensors(function, old, seen)) is not old:
            object.__setattr__(value, name, new)
    return value


def samples_in(inputs: Any) -> int:
    if isinstance(inputs, torch.Tensor):
        return inputs.shape[0] if inputs.dim() else 1
    return next((leaf.shape[0] for leaf in leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.dim()), 1)


def is_ordinary(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_nested or tensor.is_quantized)
    return is_plain and tensor.is_cpu and tensor.layout is torch.strided


def memory_id(tensor: torch.Tensor) -> int:
    return int(super(torch.Tensor, tensor).untyped_storage()._cdata)
