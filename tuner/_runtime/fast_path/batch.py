"""Finds the rows and the tokens among a graph's inputs, and cuts those inputs down."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.process import on_one_thread

# Dynamo's graph of free sizes holds from this size on.
LEAST_SIZE = 2
# For each input of tokens, the values that it holds at the padded positions.
Fillers = tuple[tuple[Any, ...], ...]


class Group(NamedTuple):
    rows: Sequence[int]
    length: int


def mentions(sizes: Sequence[Any], symbols: Collection[Any]) -> bool:
    return any(word in symbols for size in sizes if isinstance(size, str) for word in re.findall(r"\w+", size))


def mask_among(module: fx.GraphModule, inputs: Sequence[Any]) -> int | None:
    """The place of an attention mask whose rows and length are free. A batch of one row has none."""
    pairs = enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs))
    return next((index for index, pair in pairs if _is_mask(*pair)), None)


def rows_among(module: fx.GraphModule) -> int | None:
    """The place of the first input whose number of rows is free."""
    firsts = [(node.meta.get("sizes") or [None])[0] for node in module.graph.find_nodes(op="placeholder")]
    return next((index for index, size in enumerate(firsts) if isinstance(size, str)), None)


class Batch:
    """Making one raises `Refusal` if the inputs could not be cut."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], leader: int, *, has_mask: bool) -> None:
        """`leader` is the place of an input that has the rows. Only if that is the mask are there tokens."""
        self.module, self.nodes, self.leader = module, list(module.graph.find_nodes(op="placeholder")), leader
        sizes, shape = [node.meta.get("sizes") or [None] for node in self.nodes], inputs[leader].shape
        free = [index for index, own in enumerate(sizes) if isinstance(own[0], str)]
        self.by_row = [index for index in free if len(inputs[index]) == shape[0]]
        self.tokens = [i for i in self.by_row if has_mask and inputs[i].shape == shape and isinstance(sizes[i][1], str)]
        # Dynamo may give each input symbols of its own.
        self.rows = {sizes[index][0] for index in self.by_row}
        self.length = {sizes[index][1] for index in self.tokens}
        self.free = self.rows | self.length
        for index, node in enumerate(self.nodes):
            is_cut = [index in self.by_row, index in self.tokens]
            if mentions(node.meta.get("sizes", [])[sum(is_cut) :], self.free):
                raise Refusal("one of its inputs is not by row")

    def fits(self, inputs: Sequence[Any]) -> bool:
        """Sizes that were equal in the first call need not be in this one."""
        shape = inputs[self.leader].shape
        has_rows = all(len(inputs[index]) == shape[0] for index in self.by_row)
        return has_rows and all(inputs[index].shape == shape for index in self.tokens)

    def fillers(self, inputs: Sequence[Any], is_padding: Tensor) -> Fillers | None:
        """None unless each input is padded with one value."""
        found = tuple(tuple(inputs[index][is_padding].unique().tolist()) for index in self.tokens)
        return found if all(len(values) <= 1 for values in found) else None

    def cut(self, inputs: Sequence[Any], group: Group) -> list[Any]:
        """A range of rows is a view, and a list of them a copy."""
        sizes = {**dict.fromkeys(self.rows, len(group.rows)), **dict.fromkeys(self.length, group.length)}
        cut: list[Any] = [sizes.get(node.meta.get("size"), value) for node, value in zip(self.nodes, inputs)]
        for index in self.tokens:
            cut[index] = cut[index][:, : group.length]
        rows = slice(group.rows.start, group.rows.stop) if isinstance(group.rows, range) else group.rows
        with on_one_thread():
            for index in self.by_row:
                cut[index] = cut[index][rows]
        return cut

    def pad(self, cut: list[Any], is_real: Tensor, fillers: Fillers) -> None:
        """Gives inputs that were cut this mask, and those values at its padded positions."""
        cut[self.leader][is_real] = 1
        for index, values in zip(self.tokens, fillers):
            cut[index][~is_real] = values[0] if values else 0


def _is_mask(node: fx.Node, value: Any) -> bool:
    sizes = node.meta.get("sizes", ())
    if len(sizes) != 2 or sizes[0] == sizes[1] or not all(str(size).isidentifier() for size in sizes):
        return False
    if "attention_mask" in node.name:
        return True
    return bool(((value == 0) | (value == 1)).all() and (value[:, 0].all() or value[:, -1].all()))
