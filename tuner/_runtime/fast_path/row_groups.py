"""Splits a call into groups of rows, by length and without their padding if it has a mask, and joins the results."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Callable

import torch
from torch import fx

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.process import on_one_thread
from tuner._runtime.fast_path.batch import LEAST_SIZE, Batch, Fillers, Group, mentions
from tuner._runtime.fast_path.token_flow import ROWS, require_rows_to_themselves

# A further group costs about as much as this many tokens for each thread, since it reads the weights once more.
_TOKENS_A_GROUP = 12
# A larger group's activations leave the CPU's caches: in tokens, and in bytes of its largest value.
_MOST_TOKENS_A_THREAD = 512
_MOST_BYTES_A_THREAD = 4 << 20
# Filling up a group of more rows could cost a small call much.
_MOST_FIXED_ROWS = 8
# The graph is followed on rows of this many tokens, with this much padding.
_FOLLOWED_TOKENS, _FOLLOWED_PADDING = 4, 9
# What may drop the length from fractions. If padding reaches one of these, following the tokens shows it. It would
# reach a maximum only now and then.
_ALONG_THE_LENGTH = re.compile("getitem|select|index_select|gather|sum|mean|matmul|bmm|einsum|.*attention.*")
# Of the operators with several results, these choose by value.
_ORDERING = re.compile("max|min|median|mode|sort|topk|kth")
# These take only a tensor's dtype.
_LIKE = re.compile("new_.*|to|type_as")


class RowGroups:
    """Making one raises `Refusal` unless the graph's sizes show that its rows stay apart."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._require_rows_apart()

    def telling_rows(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The batch at its full width, with only the rows that hold its extremes, or the most and fewest tokens."""
        batch, leader = self.batch, inputs[self.batch.leader]
        order = (leader != 0).reshape(len(leader), -1).sum(1).argsort().tolist()
        rows = {*order[:LEAST_SIZE], order[-1]}
        for index in batch.by_row:
            table = inputs[index].reshape(len(leader), -1).double()
            if table.max() > table.min():
                rows |= {int(table.amax(1).argmax()), int(table.amin(1).argmin())}
        return batch.cut(inputs, Group(sorted(rows), leader.shape[-1]))

    def _require_rows_apart(self) -> None:
        rows, length = self.batch.rows, self.batch.length
        for node in self.batch.module.graph.nodes:
            sizes, given = node.meta.get("sizes"), node.all_input_nodes
            if node.op == "output" and not all(map(self._is_by_row, given)):
                raise Refusal("its outputs hold values at the padded positions, or are not by row")
            has_rows = any(mentions(each.meta.get("sizes", ()), rows) for each in given)
            if has_rows and sizes is not None and not (mentions(sizes, rows) or _LIKE.fullmatch(str(node.target))):
                raise Refusal("it mixes the rows of a batch")
            long = [x for x in given if x.meta.get("holds_fractions") and mentions(x.meta["sizes"], length)]
            if long and node.op != "output" and "size" not in node.meta and not mentions(sizes or (), length):
                name = str(getattr(node.target, "__name__", node.target))
                is_split = sizes is None and not _ORDERING.search(name)
                if not (is_split or _ALONG_THE_LENGTH.fullmatch(name) or _LIKE.fullmatch(name)):
                    raise Refusal(f"it takes {name} over a row, which the padding could win")

    def _is_by_row(self, node: fx.Node) -> bool:
        sizes = node.meta.get("sizes") or [None]
        return sizes == [0] or (sizes[0] in self.batch.rows and not mentions(sizes[1:], self.batch.free))


class EvenGroups(RowGroups):
    """Of whole rows. The graph's values are followed at once."""

    def __init__(self, batch: Batch, example: Sequence[Any]) -> None:
        super().__init__(batch)
        rows = list(range(len(example[batch.leader])))
        few = batch.cut(example, Group((rows * ROWS)[:ROWS], 0))
        self._bytes_a_number = require_rows_to_themselves(batch, few) / self._numbers_in(few)
        # If set, every group has this many rows, and the last is filled up with repeats.
        self.fixed_rows: int | None = None

    def fix_rows(self, inputs: Sequence[Any], streams: int, threads: int) -> None:
        """A runtime is faster on fixed shapes. That is safe where a few rows already fill the caches."""
        groups = self.groups(inputs, streams, threads)
        sizes = {size for node in self.batch.nodes for size in node.meta.get("sizes", ()) if isinstance(size, str)}
        if sizes == self.batch.rows and len(groups) > streams and len(groups[0].rows) <= _MOST_FIXED_ROWS:
            self.fixed_rows = len(groups[0].rows)

    def groups(self, inputs: Sequence[Any], streams: int, threads: int) -> list[Group]:
        """Each stream gets equally many, which fit its caches."""
        rows, size = len(inputs[self.batch.leader]), self._bytes_a_number * self._numbers_in(inputs)
        if each := self.fixed_rows:
            whole = [Group(range(start, start + each), 0) for start in range(0, rows - each + 1, each)]
            last = [min(row, rows - 1) for row in range(len(whole) * each, math.ceil(rows / each) * each)]
            return [*whole, Group(last, 0)] if last else whole
        turns = max(1, math.ceil(size / (_MOST_BYTES_A_THREAD * threads * streams)))
        count = max(1, min(turns * streams, rows // LEAST_SIZE))
        return [Group(range(index * rows // count, (index + 1) * rows // count), 0) for index in range(count)]

    def _numbers_in(self, inputs: Sequence[Any]) -> int:
        return max(1, *(inputs[index].numel() for index in self.batch.by_row))


class TrimmedGroups(RowGroups):
    """Of rows of like length, without the padding at their ends. The values are followed once there is padding."""

    def __init__(self, batch: Batch, checking: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__(batch)
        self._checking = checking
        self._followed: set[Fillers] = set()

    def groups(self, inputs: Sequence[Any], streams: int, threads: int) -> list[Group]:
        """Empty if the call is best left whole. Raises `Refusal` if the padding could change the answers."""
        mask = inputs[self.batch.leader]
        width = mask.shape[1]
        # A row with no token at all attends to its padding.
        lengths = (width - (mask != 0).flip(1).byte().argmax(1)).clamp(min=LEAST_SIZE).tolist()
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        most = min(_MOST_TOKENS_A_THREAD * threads, math.ceil(len(order) / streams) * max(lengths))
        groups = _by_length(order, lengths, _TOKENS_A_GROUP * threads, most)
        if groups == [Group(order, width)]:
            return []
        fillers = self.batch.fillers(inputs, torch.arange(width) >= torch.tensor(lengths)[:, None])
        if fillers is None:
            return []
        if fillers not in self._followed:
            with self._checking():
                self._follow(inputs, order, fillers)
            self._followed.add(fillers)
        # The streams end together if the small ones come last.
        return sorted(groups, key=lambda group: -len(group.rows) * group.length)

    def _follow(self, inputs: Sequence[Any], rows: list[int], fillers: Fillers) -> None:
        """On the first tokens of the first of these rows, and on padding that holds what this call's does."""
        width = inputs[self.batch.leader].shape[1]
        real = max(LEAST_SIZE, min(_FOLLOWED_TOKENS, width - 1))
        longer = min(width, real + _FOLLOWED_PADDING) if all(fillers) else real
        padded = self.batch.cut(inputs, Group((rows * ROWS)[:ROWS], longer))
        self.batch.pad(padded, (torch.arange(longer) < real).expand(ROWS, longer), fillers)
        require_rows_to_themselves(self.batch, padded, real)


def joined(parts: Sequence[Sequence[Any]], groups: Sequence[Group]) -> list[Any]:
    """The groups' results, with the rows in the call's order."""
    rows = [row for group in groups for row in group.rows]
    places = slice(rows[-1] + 1) if rows == sorted(rows) else torch.tensor(rows).argsort()
    with on_one_thread():
        return [torch.cat(own)[places] if own[0].numel() else own[0] for own in zip(*parts)]


def _by_length(order: list[int], lengths: list[int], most_wasted: int, most_tokens: int) -> list[Group]:
    """From the longest row down, a group ends where it would waste more than another group costs."""
    groups: list[tuple[list[int], int]] = [([], lengths[order[0]])]
    wasted = 0
    for place, row in enumerate(order):
        rows, length = groups[-1]
        wasted += length - lengths[row]
        is_full = wasted > most_wasted or (len(rows) + 1) * length > most_tokens
        if is_full and len(rows) >= LEAST_SIZE and len(order) - place >= LEAST_SIZE:
            groups.append(([], lengths[row]))
            wasted = 0
        groups[-1][0].append(row)
    return [Group(*each) for each in groups]
