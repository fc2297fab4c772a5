"""Runs a graph on groups of rows of like length, without the padding at their ends, and puts the results in order."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Callable, NamedTuple

import torch
from torch import fx

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.process import on_one_thread
from tuner._runtime.fast_path.token_flow import KEPT_ROWS, ROWS, mentions, require_rows_to_themselves

# A further group costs about as much as this many tokens for each thread, since it reads the weights once more.
_TOKENS_A_GROUP = 12
# A larger group's activations leave the CPU's caches.
_MOST_TOKENS_A_THREAD = 512
# Dynamo's graph of free sizes holds from this size on.
_LEAST_SIZE = 2
# The graph is followed on rows of this many tokens, with this much padding.
_FOLLOWED_TOKENS, _FOLLOWED_PADDING = 4, 9
# What may drop the length from fractions. If padding reaches one of these, following the tokens shows it. It would
# reach a maximum only now and then.
_ALONG_THE_LENGTH = re.compile("getitem|select|index_select|gather|sum|mean|matmul|bmm|einsum|.*attention.*")
# Of the operators with several results, these choose by value.
_ORDERING = re.compile("max|min|median|mode|sort|topk|kth")
# These take only a tensor's dtype.
_LIKE = re.compile("new_.*|to|type_as")


class Group(NamedTuple):
    rows: list[int]
    length: int


def mask_among(module: fx.GraphModule, inputs: Sequence[Any]) -> int | None:
    """The place of an attention mask whose rows and length are free. A batch of one row has none."""
    pairs = enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs))
    return next((index for index, pair in pairs if _is_mask(*pair)), None)


class Padding:
    """Making one raises `Refusal` unless the graph's sizes allow it. Its values are followed once there is padding."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], mask: int) -> None:
        """`mask` is the place of the attention mask among the graph's inputs."""
        self._module, self._nodes, self._mask = module, list(module.graph.find_nodes(op="placeholder")), mask
        sizes, shape = [node.meta.get("sizes") or [None] for node in self._nodes], inputs[mask].shape
        free = [index for index, own in enumerate(sizes) if isinstance(own[0], str)]
        self._by_row = [index for index in free if len(inputs[index]) == shape[0]]
        self._tokens = [i for i in self._by_row if inputs[i].shape == shape and isinstance(sizes[i][1], str)]
        # Dynamo may give each input symbols of its own.
        self._rows = {sizes[index][0] for index in self._by_row}
        self._length = {sizes[index][1] for index in self._tokens}
        self._require_rows_apart()
        # What the padded positions held, each time that the graph was followed.
        self._followed: set[tuple[Any, ...]] = set()

    def groups(self, inputs: Sequence[Any], setting_up: Callable[[], AbstractContextManager[None]]) -> list[Group]:
        """Empty if the call is best left whole. Raises `Refusal` if the padding could change the answers."""
        mask = inputs[self._mask]
        rows, width = mask.shape
        if any(len(inputs[i]) != rows for i in self._by_row) or any(inputs[i].shape[1] != width for i in self._tokens):
            return []
        # A row with no token at all attends to its padding.
        lengths = (width - (mask != 0).flip(1).byte().argmax(1)).clamp(min=_LEAST_SIZE).tolist()
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        groups = _grouped(order, lengths, torch.get_num_threads())
        if groups == [Group(order, width)]:
            return []
        is_padding = torch.arange(width) >= torch.tensor(lengths)[:, None]
        fillers = tuple(tuple(inputs[index][is_padding].unique().tolist()) for index in self._tokens)
        if any(len(values) > 1 for values in fillers):
            return []
        if fillers not in self._followed:
            with setting_up():
                self._follow(inputs, order, fillers)
            self._followed.add(fillers)
        return groups

    def run(self, function: Callable[..., Sequence[Any]], inputs: Sequence[Any], groups: list[Group]) -> list[Any]:
        """`function` takes the graph's inputs as one list."""
        parts = [function(self.cut(inputs, group)) for group in groups]
        places = torch.tensor([row for group in groups for row in group.rows]).argsort()
        with on_one_thread():
            return [torch.cat(own)[places] if own[0].numel() else own[0] for own in zip(*parts)]

    def cut(self, inputs: Sequence[Any], group: Group) -> list[Any]:
        sizes = {**dict.fromkeys(self._rows, len(group.rows)), **dict.fromkeys(self._length, group.length)}
        cut: list[Any] = [sizes.get(node.meta.get("size"), value) for node, value in zip(self._nodes, inputs)]
        for index in self._tokens:
            cut[index] = cut[index][:, : group.length]
        with on_one_thread():
            for index in self._by_row:
                cut[index] = cut[index][group.rows]
        return cut

    def telling_rows(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The batch at its full width, with only its longest and shortest rows and those that hold its extremes."""
        mask = inputs[self._mask]
        order = (mask != 0).sum(1).argsort().tolist()
        rows = {*order[:_LEAST_SIZE], order[-1]}
        for index in self._by_row:
            table = inputs[index].reshape(len(mask), -1).double()
            if table.max() > table.min() and index != self._mask:
                rows |= {int(table.amax(1).argmax()), int(table.amin(1).argmin())}
        return self.cut(inputs, Group(sorted(rows), mask.shape[1]))

    def _follow(self, inputs: Sequence[Any], rows: list[int], fillers: Sequence[Sequence[Any]]) -> None:
        """On the first tokens of the first of these rows, and on padding that holds what this call's does."""
        width = inputs[self._mask].shape[1]
        real = max(_LEAST_SIZE, min(_FOLLOWED_TOKENS, width - 1))
        longer = min(width, real + _FOLLOWED_PADDING) if all(fillers) else real
        padded = self.cut(inputs, Group((rows * ROWS)[:ROWS], longer))
        padded[self._mask][:, :real] = 1
        for index, values in zip(self._tokens, fillers):
            padded[index][:, real:] = values[0] if values else 0
        bare = self.cut(padded, Group(KEPT_ROWS, real))
        require_rows_to_themselves(self._module, padded, bare, self._mask, self._rows, self._length)

    def _require_rows_apart(self) -> None:
        for index, node in enumerate(self._nodes):
            # What `cut` leaves as it is.
            left = node.meta.get("sizes", [])[(index in self._by_row) + (index in self._tokens) :]
            if mentions(left, self._rows | self._length):
                raise Refusal("one of its inputs is not by row")
        for node in self._module.graph.nodes:
            sizes, given = node.meta.get("sizes"), node.all_input_nodes
            if node.op == "output" and not all(map(self._is_by_row, given)):
                raise Refusal("its outputs hold values at the padded positions, or are not by row")
            has_rows = any(mentions(each.meta.get("sizes", ()), self._rows) for each in given)
            if (
                has_rows
                and sizes is not None
                and not (mentions(sizes, self._rows) or _LIKE.fullmatch(str(node.target)))
            ):
                raise Refusal("it mixes the rows of a batch")
            long = [x for x in given if x.meta.get("holds_fractions") and mentions(x.meta["sizes"], self._length)]
            if long and node.op != "output" and "size" not in node.meta and not mentions(sizes or (), self._length):
                name = str(getattr(node.target, "__name__", node.target))
                is_split = sizes is None and not _ORDERING.search(name)
                if not (is_split or _ALONG_THE_LENGTH.fullmatch(name) or _LIKE.fullmatch(name)):
                    raise Refusal(f"it takes {name} over a row, which the padding could win")

    def _is_by_row(self, node: fx.Node) -> bool:
        sizes = node.meta.get("sizes") or [None]
        return sizes == [0] or (sizes[0] in self._rows and not mentions(sizes[1:], self._rows | self._length))


def _grouped(order: list[int], lengths: list[int], threads: int) -> list[Group]:
    """From the longest row down, a group ends where it would waste more than another group costs."""
    groups = [Group([], lengths[order[0]])]
    wasted = 0
    for place, row in enumerate(order):
        rows, length = groups[-1]
        wasted += length - lengths[row]
        is_full = wasted > _TOKENS_A_GROUP * threads or (len(rows) + 1) * length > _MOST_TOKENS_A_THREAD * threads
        if is_full and len(rows) >= _LEAST_SIZE and len(order) - place >= _LEAST_SIZE:
            groups.append(Group([], lengths[row]))
            wasted = 0
        groups[-1].rows.append(row)
    return groups


def _is_mask(node: fx.Node, value: Any) -> bool:
    sizes = node.meta.get("sizes", ())
    if len(sizes) != 2 or sizes[0] == sizes[1] or not all(str(size).isidentifier() for size in sizes):
        return False
    return "attention_mask" in node.name or bool(((value == 0) | (value == 1)).all() and value[:, 0].all())
