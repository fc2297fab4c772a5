"""Follows the tokens through a graph, to show that neither the padding nor another row can reach a row's answers.

The graph runs on a few short rows with padding, and on two of them without it. Every value must then agree at the real
positions. Weights and activations could hide a dependence that only some texts wake, so each value that follows from
the weights is replaced by random numbers before it is used. Only what the mask has silenced stays as it is. Likewise,
each comparison of tokens or of such values is made to come out both ways.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import memory_id, tensors_in

# Of this many rows, those are kept that have another before them and after them.
ROWS, KEPT_ROWS = 4, [1, 2]
# Sums in another order differ by less than this share of a value's largest number.
_ROUNDING = 1e-4
# A softmax gives such a score no weight.
_SILENT_SCORE = -5e3
_ARITHMETIC = re.compile(r"_*[ir]?(add|sub|mul|div|truediv|floordiv|pow|clamp.*|[lg][te])_*")
_DEPENDS = "its answers depend on the padding, or on the other rows"


def mentions(sizes: Sequence[Any], symbols: Collection[Any]) -> bool:
    return any(word in symbols for size in sizes if isinstance(size, str) for word in re.findall(r"\w+", size))


def require_rows_to_themselves(
    module: fx.GraphModule, padded: Sequence[Any], bare: Sequence[Any], mask: int, rows: set[Any], length: set[Any]
) -> None:
    """`bare` is the rows `KEPT_ROWS` of `padded` without padding. `rows` and `length` are those sizes' symbols."""
    try:
        for is_inverted in (False, True):
            flow = _Flow(module, padded, bare, mask, rows, length, is_inverted)
            for node in module.graph.nodes:
                if node.op not in ("placeholder", "output"):
                    flow.run(node)
            if not flow.has_compared:
                break
    except (RuntimeError, IndexError) as error:
        raise Refusal("it works only on whole batches") from error


class _Flow:
    def __init__(
        self,
        module: fx.GraphModule,
        padded: Sequence[Any],
        bare: Sequence[Any],
        mask: int,
        rows: set[Any],
        length: set[Any],
        is_inverted: bool,
    ) -> None:
        inputs = list(module.graph.find_nodes(op="placeholder"))
        self._padded, self._bare = fx.Interpreter(module), fx.Interpreter(module)
        self._padded.env, self._bare.env = dict(zip(inputs, padded)), dict(zip(inputs, bare))
        self._rows, self._length, self._generator = rows, length, torch.Generator().manual_seed(0)
        # The nodes that follow from weights or other fractions. All else follows from the tokens and the mask alone.
        self._data = {node for node in inputs if node.meta.get("holds_fractions") and node is not inputs[mask]}
        given = {node for node in inputs if mentions(node.meta.get("sizes", ()), rows)}
        # Those that follow from any of a row's inputs; and from one that is not its mask.
        self._of_rows, self._of_tokens = given, given - {inputs[mask]}
        self._is_inverted, self.has_compared = is_inverted, False
        # The numbers that follow from the width of the batch.
        self._widths = {node for node in inputs if mentions([node.meta.get("size")], length)}
        # The memory of the values that the mask has silenced.
        self._silenced: dict[int, Tensor] = {}

    def run(self, node: fx.Node) -> None:
        padded, bare = self._padded.run_node(node), self._bare.run_node(node)
        given = node.all_input_nodes
        if not tensors_in(padded):
            if mentions([node.meta.get("size")], self._length) or not self._widths.isdisjoint(given):
                self._widths.add(node)
        else:
            for kind in (self._data, self._of_rows, self._of_tokens):
                if not kind.isdisjoint(given):
                    kind.add(node)
        if isinstance(padded, Tensor) and "sizes" in node.meta:
            padded, bare = self._checked(node, padded, bare)
        elif self._is_masked(node):
            self._silenced.update({memory_id(each): each for each in tensors_in(padded)})
        self._padded.env[node], self._bare.env[node] = padded, bare

    def _checked(self, node: fx.Node, padded: Tensor, bare: Tensor) -> tuple[Tensor, Tensor]:
        """The two values that the graph goes on with."""
        sizes, free = node.meta["sizes"], self._rows | self._length
        is_data, has_length = node in self._data, mentions(sizes, self._length)
        name = str(getattr(node.target, "__name__", node.target))
        if (
            (is_data or node in self._of_tokens)
            and _ARITHMETIC.fullmatch(name)
            and not self._widths.isdisjoint(node.all_input_nodes)
        ):
            raise Refusal("it computes with the width of the batch")
        if is_data and has_length and not padded.is_floating_point() and not name.startswith("new_"):
            raise Refusal("it picks among tokens by their values, which the padding could win")
        # Where rows and tokens are flattened into one dimension, the real positions are known again afterwards.
        if self._is_flattened(node):
            if self._is_masked(node):
                self._silenced[memory_id(padded)] = padded
            return padded, bare
        # Such as the numbers of the rows, which differ rightly. What is made of them is compared.
        if mentions(sizes, self._rows) and not (is_data or node in self._of_rows):
            return padded, bare
        first = KEPT_ROWS[0]
        real = tuple(slice(first, first + n) if size in self._rows else slice(n) for size, n in zip(sizes, bare.shape))
        if not _agree(padded[real], bare):
            raise Refusal(_DEPENDS)
        if not mentions(sizes, free) or self._is_view(node, padded):
            return padded, bare
        if padded.dtype is torch.bool and (is_data or node in self._of_tokens):
            flags = self._both_ways(sizes, padded, bare)
            return flags, flags[real].clone()
        if not (is_data and padded.is_floating_point()):
            return padded, bare
        # Either sign may win a maximum over tokens. Elsewhere a root may be taken.
        fresh = torch.rand(padded.shape, generator=self._generator) + 0.25
        if has_length:
            fresh *= torch.randint(2, padded.shape, generator=self._generator) * 2 - 1
        fresh = torch.empty_like(padded).copy_(fresh)
        for dim in self._silent_dimensions(node, padded, bare):
            beyond = (*[slice(None)] * dim, slice(bare.shape[dim], None))
            fresh[beyond] = padded[beyond]
            self._silenced.update({memory_id(each): each for each in (padded, fresh)})
        return fresh, torch.empty_like(bare).copy_(fresh[real])

    def _both_ways(self, sizes: Sequence[Any], padded: Tensor, bare: Tensor) -> Tensor:
        """Neighbouring tokens differ, and so do the two rows that are kept. The padding keeps its flags."""
        self.has_compared = True
        count = torch.full(padded.shape, int(self._is_inverted))
        is_real = torch.ones(padded.shape, dtype=torch.bool)
        for dim, size in enumerate(sizes):
            places = torch.arange(padded.shape[dim]).view(-1, *[1] * (len(sizes) - dim - 1))
            if size in self._length:
                count, is_real = count + places, is_real & (places < bare.shape[dim])
            elif size in self._rows:
                count = count + (places > KEPT_ROWS[0])
        return torch.where(is_real, count % 2 == 0, padded)

    def _is_flattened(self, node: fx.Node) -> bool:
        free = self._rows | self._length
        return any(size not in free and mentions([size], free) for size in node.meta.get("sizes", ()))

    def _silent_dimensions(self, node: fx.Node, padded: Tensor, bare: Tensor) -> list[int]:
        """Those along which the mask has made the padding zero, or a score that a softmax ignores."""
        if not self._is_masked(node) or _is_silent(bare):
            return []
        tokens = [dim for dim, size in enumerate(node.meta["sizes"]) if size in self._length]
        return [dim for dim in tokens if _is_silent(padded.tensor_split([bare.shape[dim]], dim)[1])]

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
