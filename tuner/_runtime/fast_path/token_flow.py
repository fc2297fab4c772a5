"""Follows the tokens through a graph, to show that the padding, or another row, cannot reach a row's answers.

The graph runs on a few rows with padding, and on a twin of them. The twin either has only two of the rows and no
padding, or has the same shape and other numbers at the padded positions. Every value must then agree at the real
positions. Weights and activations could hide a dependence that only some texts wake, so each value that follows from
the weights is replaced by random numbers before it is used. Only what the mask has silenced stays as it is. Likewise,
each comparison of tokens or of such values is made to come out both ways.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import memory_id, tensors_in
from tuner._runtime.backends.support.sandbox import Sandbox, outside_inference_mode
from tuner._runtime.fast_path.batch import Batch, Group, mentions

# Of this many rows, those are kept that have another before them and after them.
ROWS, _KEPT_ROWS = 4, [1, 2]
# Sums in another order differ by less than this share of a value's largest number.
_ROUNDING = 1e-4
# A softmax gives such a score no weight.
_SILENT_SCORE = -5e3
_ARITHMETIC = re.compile(r"_*[ir]?(add|sub|mul|div|truediv|floordiv|pow|clamp.*|[lg][te])_*")
# Whatever their weights are, these keep rows and tokens apart.
_BY_TOKEN = (functional.linear, functional.embedding, torch.addmm)
_DEPENDS = "its answers depend on the padding, or on the other rows"


def require_rows_to_themselves(batch: Batch, padded: Sequence[Any], length: int = 0) -> int:
    """`padded` has `ROWS` rows of `length` real tokens, if it has tokens. Returns the bytes of the largest value."""
    return _follow(_Cut, batch, padded, batch.cut(padded, Group(_KEPT_ROWS, length)))


def require_padding_unread(batch: Batch, padded: Sequence[Any]) -> None:
    """For any weights and random draws, since the graph may be in training."""
    given = [value.detach() if isinstance(value, Tensor) else value for value in padded]
    generator = torch.Generator().manual_seed(1)
    for index, node in enumerate(batch.nodes):
        is_weight = node.meta.get("holds_fractions") and index not in batch.by_row and given[index].dim()
        if is_weight and any(user.target not in _BY_TOKEN for user in node.users):
            given[index] = torch.empty_like(given[index]).uniform_(0.25, 1.25, generator=generator)
    with outside_inference_mode():
        _follow(_Refilled, batch, given, given)


def _follow(kind: type[_Flow], batch: Batch, padded: Sequence[Any], twin: Sequence[Any]) -> int:
    try:
        for is_inverted in (False, True):
            flow = kind(batch, padded, twin, is_inverted)
            for node in batch.module.graph.nodes:
                if node.op not in ("placeholder", "output"):
                    flow.run(node)
            if not flow.has_compared:
                break
    except (RuntimeError, IndexError) as error:
        raise Refusal("it works only on whole batches") from error
    return flow.most_bytes


class _Flow:
    def __init__(self, batch: Batch, padded: Sequence[Any], twin: Sequence[Any], is_inverted: bool) -> None:
        inputs, self._batch = batch.nodes, batch
        self._padded, self._twin = fx.Interpreter(batch.module), fx.Interpreter(batch.module)
        self._padded.env, self._twin.env = dict(zip(inputs, padded)), dict(zip(inputs, twin))
        self._generator = torch.Generator().manual_seed(0)
        masks = {inputs[batch.leader]} if batch.tokens else set()
        self._is_real = padded[batch.leader] != 0
        # The nodes that follow from weights or other fractions. All else follows from the tokens and the mask alone.
        self._data = {node for node in inputs if node.meta.get("holds_fractions")} - masks
        given = {node for node in inputs if mentions(node.meta.get("sizes", ()), batch.rows)}
        # Those that follow from any of a row's inputs; and from one that is not its mask.
        self._of_rows, self._of_tokens = given, given - masks
        self._is_inverted, self.has_compared, self.most_bytes = is_inverted, False, 0
        # The memory of the values that the mask has silenced.
        self._silenced: dict[int, Tensor] = {}

    def run(self, node: fx.Node) -> None:
        padded, twin = self._value(self._padded, node), self._value(self._twin, node)
        if tensors_in(padded):
            for kind in (self._data, self._of_rows, self._of_tokens):
                if not kind.isdisjoint(node.all_input_nodes):
                    kind.add(node)
        self._look_at(node, padded)
        if isinstance(padded, Tensor) and "sizes" in node.meta:
            padded, twin = self._checked(node, padded, twin)
        elif self._is_masked(node):
            self._silenced.update({memory_id(each): each for each in tensors_in(padded)})
        self._padded.env[node], self._twin.env[node] = padded, twin
        for used_up in self._padded.user_to_last_uses.get(node, ()):
            del self._padded.env[used_up], self._twin.env[used_up]

    def _value(self, interpreter: fx.Interpreter, node: fx.Node) -> Any:
        return interpreter.run_node(node)

    def _look_at(self, node: fx.Node, value: Any) -> None:
        """Raises `Refusal` for what no comparison of values would show."""
        length, sizes = self._batch.length, node.meta.get("sizes", ())
        if sizes and any(isinstance(size, int) and size != own for size, own in zip(sizes, value.shape)):
            raise IndexError("a slice has come out short")
        if node in self._data and "sizes" in node.meta and not _name_of(node).startswith("new_"):
            has_length = mentions(node.meta["sizes"], length)
            if has_length and not value.is_floating_point():
                raise Refusal("it picks among tokens by their values, which the padding could win")
            flattened = [each for each in node.all_input_nodes if each in self._data and self._is_flattened(each)]
            if not has_length and any(mentions(each.meta["sizes"], length) for each in flattened):
                raise Refusal("it sums up tokens whose places are no longer known")

    def _checked(self, node: fx.Node, padded: Tensor, twin: Tensor) -> tuple[Tensor, Tensor]:
        """The two values that the graph goes on with."""
        sizes, is_data = node.meta["sizes"], node in self._data
        # Where rows and tokens are flattened into one dimension, the real positions are known again afterwards.
        if self._is_flattened(node):
            if self._is_masked(node):
                self._silenced[memory_id(padded)] = padded
            return padded, twin
        # Such as the numbers of the rows, which differ rightly. What is made of them is compared.
        if mentions(sizes, self._batch.rows) and not (is_data or node in self._of_rows):
            return padded, twin
        if not _agree(*self._real_parts(sizes, padded, twin)):
            raise Refusal(_DEPENDS)
        if not mentions(sizes, self._batch.free) or self._is_view(node, padded):
            return padded, twin
        self.most_bytes = max(self.most_bytes, padded.nbytes)
        if padded.dtype is torch.bool and (is_data or node in self._of_tokens):
            fresh, is_set = self._both_ways(sizes, padded), torch.tensor(True)
        elif is_data and padded.is_floating_point():
            is_set = self._silent_places(node, padded)
            fresh = self._random_like(padded, sizes)
            if is_set.any():
                fresh.copy_(padded.where(is_set, fresh))
                self._silenced.update({memory_id(each): each for each in (padded, fresh)})
        else:
            return padded, twin
        return fresh, torch.empty_like(twin).copy_(self._twin_of(sizes, fresh, twin, is_set))

    def _real_parts(self, sizes: Sequence[Any], padded: Tensor, twin: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _twin_of(self, sizes: Sequence[Any], fresh: Tensor, twin: Tensor, is_set: Tensor) -> Tensor:
        """What takes the place of `twin`. Where `is_set`, even a padded position does not hold just any number."""
        raise NotImplementedError

    def _random_like(self, value: Tensor, sizes: Sequence[Any]) -> Tensor:
        """Either sign may win a maximum over tokens. Elsewhere a root may be taken."""
        fresh = torch.rand(value.shape, generator=self._generator)
        if mentions(sizes, self._batch.length):
            fresh = 2 * fresh - 1
        return torch.empty_like(value).copy_(fresh + 0.25 * fresh.sign())

    def _real_along(self, sizes: Sequence[Any]) -> list[Tensor]:
        """For each dimension of tokens, where they are real. Each is shaped to be broadcast over the value."""
        row = next((dim for dim, size in enumerate(sizes) if size in self._batch.rows), None)
        found = []
        for dim in (dim for dim, size in enumerate(sizes) if size in self._batch.length):
            is_real = self._is_real.any(0, keepdim=True) if row is None else self._is_real
            shape = [len(is_real) if each == row else -1 if each == dim else 1 for each in range(len(sizes))]
            found.append((is_real.t() if dim < (row or 0) else is_real).reshape(shape))
        return found

    def _both_ways(self, sizes: Sequence[Any], padded: Tensor) -> Tensor:
        """Neighbouring tokens differ, and so do the two rows that are kept. The padding keeps its flags."""
        self.has_compared = True
        count = torch.full(padded.shape, int(self._is_inverted))
        for dim, size in enumerate(sizes):
            places = torch.arange(padded.shape[dim]).view(-1, *[1] * (len(sizes) - dim - 1))
            if size in self._batch.length:
                count = count + places
            elif size in self._batch.rows:
                count = count + (places > _KEPT_ROWS[0])
        return torch.where(_all_of(self._real_along(sizes)), count % 2 == 0, padded)

    def _is_flattened(self, node: fx.Node) -> bool:
        free = self._batch.free
        return any(size not in free and mentions([size], free) for size in node.meta.get("sizes", ()))

    def _silent_places(self, node: fx.Node, padded: Tensor) -> Tensor:
        """The padding along each dimension where the mask has made it zero, or a score that a softmax ignores."""
        places, along = torch.tensor(False), self._real_along(node.meta["sizes"])
        if along and self._is_masked(node) and not _is_silent(padded.masked_select(_all_of(along))):
            for is_real in along:
                beyond = ~is_real & _all_of([other for other in along if other is not is_real])
                if _is_silent(padded.masked_select(beyond)):
                    places = places | beyond
        return places

    def _is_masked(self, node: fx.Node) -> bool:
        """Whether it takes something that follows from the mask alone, or that the mask has silenced."""
        return any(
            each not in self._data or memory_id(tensor) in self._silenced
            for each in node.all_input_nodes
            for tensor in tensors_in(self._padded.env[each])
        )

    def _is_view(self, node: fx.Node, value: Tensor) -> bool:
        """Of a value that has been replaced already."""
        given = [self._padded.env[each] for each in node.all_input_nodes if not self._is_flattened(each)]
        return any(isinstance(x, Tensor) and x is not value and memory_id(x) == memory_id(value) for x in given)


class _Cut(_Flow):
    """The twin has two of the rows, and no padding."""

    def __init__(self, batch: Batch, padded: Sequence[Any], twin: Sequence[Any], is_inverted: bool) -> None:
        super().__init__(batch, padded, twin, is_inverted)
        # The numbers that follow from the size of the batch.
        self._sizes = {node for node in batch.nodes if mentions([node.meta.get("size")], batch.free)}

    def _look_at(self, node: fx.Node, value: Any) -> None:
        super()._look_at(node, value)
        takes_a_size = not self._sizes.isdisjoint(node.all_input_nodes)
        if not tensors_in(value):
            if takes_a_size or mentions([node.meta.get("size")], self._batch.free):
                self._sizes.add(node)
        elif takes_a_size and (node in self._data or node in self._of_tokens) and _ARITHMETIC.fullmatch(_name_of(node)):
            raise Refusal("it computes with the size of the batch")

    def _real_parts(self, sizes: Sequence[Any], padded: Tensor, twin: Tensor) -> tuple[Tensor, Tensor]:
        first, rows = _KEPT_ROWS[0], self._batch.rows
        real = tuple(slice(first, first + n) if size in rows else slice(n) for size, n in zip(sizes, twin.shape))
        return padded[real], twin

    def _twin_of(self, sizes: Sequence[Any], fresh: Tensor, twin: Tensor, is_set: Tensor) -> Tensor:
        return self._real_parts(sizes, fresh, twin)[0]


class _Refilled(_Flow):
    """The twin has other numbers at the padded positions."""

    def _value(self, interpreter: fx.Interpreter, node: fx.Node) -> Any:
        # Both draw the same numbers, and none of the program's.
        with Sandbox():
            return interpreter.run_node(node)

    def _is_masked(self, node: fx.Node) -> bool:
        """A layer that is not computed there gives no zeros for zeros."""
        return node.target not in _BY_TOKEN and super()._is_masked(node)

    def _real_parts(self, sizes: Sequence[Any], padded: Tensor, twin: Tensor) -> tuple[Tensor, Tensor]:
        is_real, zero = _all_of(self._real_along(sizes)), padded.new_zeros(())
        return padded.where(is_real, zero), twin.where(is_real, zero)

    def _twin_of(self, sizes: Sequence[Any], fresh: Tensor, twin: Tensor, is_set: Tensor) -> Tensor:
        stays = is_set | _all_of(self._real_along(sizes))
        return fresh if stays.all() else fresh.where(stays, self._random_like(fresh, sizes))


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _all_of(flags: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.logical_and, flags, torch.tensor(True))


def _is_silent(values: Tensor) -> bool:
    return bool(((values == 0) | (values < _SILENT_SCORE)).all())


def _agree(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not one.is_floating_point() or not one.numel():
        return one.equal(other)
    # Numbers that are all NaN would agree whatever went into them.
    if one.isnan().all():
        return False
    ordinary = other[other.isfinite() & (other > _SILENT_SCORE)]
    scale = float(ordinary.abs().max()) if ordinary.numel() else 0.0
    rounding = max(_ROUNDING, 4 * torch.finfo(one.dtype).eps)
    return one.allclose(other, rtol=rounding, atol=rounding * scale, equal_nan=True)
