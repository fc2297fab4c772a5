"""A call of a transformers model, taken apart into plain values and tensors, and made again from those."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import PLAIN, is_ordinary

# Our name for a mask that covers the frames of a recording, and not what the encoder makes of them.
FEATURES_MASK = "features_attention_mask"
# The tensors that a call may have, with their first dimensions. Any further ones are fixed.
# "new" counts the call's own tokens, "all" adds those in the cache, and "source" is the encoder's length.
_DIMENSIONS = {
    "input_ids": ("rows", "new"),
    "decoder_input_ids": ("rows", "new"),
    "position_ids": ("rows", "new"),
    "decoder_position_ids": ("rows", "new"),
    "cache_position": ("new",),
    "attention_mask": ("rows", "all"),
    "decoder_attention_mask": ("rows", "all"),
    "encoder_outputs": ("rows", "source"),
    "input_features": ("rows",),
    FEATURES_MASK: ("rows",),
}
# The first has replaced the second.
CACHE_NAMES = ("cache", "past_key_values")
ENCODED = "encoder_outputs"
MASK = "attention_mask"
# What a model calls of its cache.
_METHODS = {"update", "get_seq_length", "get_mask_sizes", "lazy_initialization"}


@dataclass(frozen=True)
class Form:
    """All of a call but its tensors' free sizes and contents."""

    plain: tuple[tuple[str, Any], ...]
    # Each tensor's name, dtype and fixed sizes.
    tensors: tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]
    cache_name: str | None

    @property
    def names(self) -> list[str]:
        return [name for name, _, _ in self.tensors]


class Step(NamedTuple):
    form: Form
    tensors: dict[str, Tensor]
    sizes: dict[str, int]
    # The keys and the values of each layer in turn: of the tokens so far, and of the encoder's outputs.
    past: list[Tensor]
    across: list[Tensor]


class Results(NamedTuple):
    # The logits, or the encoder's last states.
    output: Tensor
    # The new tokens' keys and values, stacked.
    added: Tensor | None
    across: list[Tensor]


def dimensions_of(name: str, names: Sequence[str] | Mapping[str, Any]) -> tuple[str, ...]:
    return ("rows", "source") if name == MASK and ENCODED in names else _DIMENSIONS[name]


def taken_apart(kwargs: dict[str, Any]) -> Step:
    """Raises `Refusal` for anything that is not known to be part of an ordinary step."""
    plain, tensors, cache_name, window = [], {}, None, sys.maxsize
    past: list[Tensor] = []
    across: list[Tensor] = []
    for name, value in sorted(kwargs.items()):
        if isinstance(value, PLAIN):
            plain.append((name, value))
        elif name in CACHE_NAMES:
            cache_name = name
            halves = halves_of(value, is_paired=ENCODED in kwargs)
            past, across = map(_tensors_of, halves)
            window = min((each.sliding_window for each in halves[0].layers if each.is_sliding), default=window)
        else:
            tensors[name] = _tensor_of(name, value)
    if _masks_features(tensors):
        tensors = {FEATURES_MASK if name == MASK else name: tensor for name, tensor in tensors.items()}
    sizes, kinds = {"past": past[0].shape[2] if past else 0}, []
    for name, tensor in tensors.items():
        dimensions = dimensions_of(name, tensors)
        if any(sizes.setdefault(each, size) != size for each, size in zip(dimensions, tensor.shape)):
            raise Refusal(f"its {name} does not have the shape of its other inputs")
        kinds.append((name, tensor.dtype, tuple(tensor.shape[len(dimensions) :])))
    length = sizes["past"] + sizes.get("new", 0)
    # Until then, such a cache grows like any other.
    if length >= window:
        raise Refusal("its text has filled the sliding window")
    if sizes.setdefault("all", length) != length or not all(each.numel() for each in tensors.values()):
        raise Refusal("its inputs are empty, or its mask does not cover the cache and the new tokens")
    return Step(Form(tuple(plain), tuple(kinds), cache_name), tensors, sizes, past, across)


def _masks_features(tensors: Mapping[str, Tensor]) -> bool:
    if MASK not in tensors:
        return False
    return "input_features" in tensors or (ENCODED in tensors and tensors[ENCODED].shape[1] != tensors[MASK].shape[1])


def with_mask(step: Step) -> Step:
    """`generate` leaves out a mask that hides nothing. With one put in, one converted model serves padding too."""
    tokens = step.tensors.get("input_ids")
    if tokens is None or MASK in step.tensors or ENCODED in step.tensors:
        return step
    mask = torch.ones(step.sizes["rows"], step.sizes["all"], dtype=torch.int64)
    form = step.form
    plain = tuple(each for each in form.plain if each[0] != MASK)
    masked = Form(plain, ((MASK, torch.int64, ()), *form.tensors), form.cache_name)
    return step._replace(form=masked, tensors={MASK: mask, **step.tensors})


def sources_of(step: Step) -> Tensor:
    """For each row, a number that it shares with its neighbours that have the same encoder's outputs, as beams do."""
    rows = step.tensors[ENCODED]
    return torch.tensor([0, *(not one.equal(other) for one, other in zip(rows, rows[1:]))]).cumsum(0)


def halves_of(cache: Any, *, is_paired: bool) -> tuple[Any, Any]:
    """The cache of the tokens so far, and that of the encoder's outputs if there is one."""
    if not is_paired:
        return cache, None
    if type(cache) is not _caches().EncoderDecoderCache:
        raise Refusal(f"its cache is a {type(cache).__name__}")
    is_filled, marks = bool(cache.cross_attention_cache.get_seq_length()), set(cache.is_updated.values())
    if (marks or {False}) != {is_filled} or any(map(callable, vars(cache).values())):
        raise Refusal("its cache of the encoder's outputs has been changed")
    return cache.self_attention_cache, cache.cross_attention_cache


def fill(cache: Any, tensors: Sequence[Tensor]) -> None:
    """Makes these the keys and values of a cache that grows."""
    if not cache.get_seq_length():
        for index in range(len(tensors) // 2):
            cache.update(tensors[2 * index][:, :, :0], tensors[2 * index + 1][:, :, :0], index)
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2]):
        layer.keys, layer.values = keys, values
        if layer.is_sliding:
            layer.cumulative_length = keys.shape[2]


def in_torch(model: Module, step: Step) -> tuple[Any, Results, list[Tensor]]:
    """Makes the call with a cache of its own. It gives the model's outputs, their tensors, and the grown cache."""
    kwargs: dict[str, Any] = {**dict(step.form.plain), **step.tensors}
    if FEATURES_MASK in kwargs:
        kwargs[MASK] = kwargs.pop(FEATURES_MASK)
    if ENCODED in kwargs:
        kwargs[ENCODED] = sys.modules["transformers.modeling_outputs"].BaseModelOutput(kwargs[ENCODED])
    if not step.form.cache_name:
        outputs = model._call_impl(**kwargs)
        return outputs, Results(outputs[0], None, []), []
    own, across = _caches().DynamicCache(), _caches().DynamicCache()
    added: list[Tensor] = []
    fill(own, step.past)
    fill(across, step.across)

    def update(keys: Tensor, values: Tensor, *args: Any, **more: Any) -> Any:
        added.extend((keys, values))
        return type(own).update(own, keys, values, *args, **more)

    own.update = update
    kwargs[step.form.cache_name] = _caches().EncoderDecoderCache(own, across) if ENCODED in kwargs else own
    outputs = model._call_impl(**kwargs)
    del own.update
    return outputs, Results(outputs[0], torch.stack(added), _tensors_of(across)), _tensors_of(own)


def _caches() -> Any:
    return sys.modules["transformers.cache_utils"]


def _tensors_of(cache: Any) -> list[Tensor]:
    if cache is None:
        return []
    caches = _caches()
    if type(cache) is not caches.DynamicCache or not hasattr(cache, "layers") or cache.offloading:
        raise Refusal(f"its cache is a {type(cache).__name__}, and not transformers' DynamicCache of version 4.56 on")
    if others := set(map(type, cache.layers)) - {caches.DynamicLayer, caches.DynamicSlidingWindowLayer}:
        raise Refusal(f"its cache has a {others.pop().__name__}")
    if not _METHODS.isdisjoint(itertools.chain(vars(cache), *map(vars, cache.layers))):
        raise Refusal("a method of its cache has been replaced")
    if not cache.get_seq_length():
        return []
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _tensor_of(name: str, value: Any) -> Tensor:
    if name == ENCODED and isinstance(value, Mapping) and list(value) == ["last_hidden_state"]:
        value = value["last_hidden_state"]
    elif name == ENCODED:
        raise Refusal("its encoder's outputs hold more than the last states")
    if name not in _DIMENSIONS or not isinstance(value, Tensor) or not is_ordinary(value):
        raise Refusal(f"it is given {name}")
    if value.dim() != (3 if value.is_floating_point() else len(_DIMENSIONS[name])):
        raise Refusal(f"its {name} has {value.dim()} dimensions")
    return value
