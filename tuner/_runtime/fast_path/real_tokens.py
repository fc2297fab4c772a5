"""Computes the layers that work token by token only on the real tokens.

Every shape stays as it was, so dropout draws the same masks, and the graph may mix its rows, as a loss does.
"""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor, fx
from torch.nn import functional

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.fast_path.batch import LEAST_SIZE, Batch, Fillers, Group, mentions
from tuner._runtime.fast_path.token_flow import ROWS, require_padding_unread

# In a layer's notes: which of its arguments holds the tokens.
_TOKENS_AT = "tokens_at"
# With less padding than this, gathering the tokens costs as much as it saves.
_LEAST_PADDING = 0.05
_FOLLOWED_WIDTH = 16
_BY_ELEMENT = (
    *(functional.gelu, functional.silu, functional.relu, torch.relu, torch.tanh, torch.sigmoid, torch.pow),
    *(operator.add, operator.mul, operator.truediv, "to"),
)


@dataclass
class Tokens:
    """Those of one call."""

    shape: torch.Size
    # The places of the real ones among all; and for each of all, its place among the real ones.
    real: Tensor
    places: Tensor
    were_gathered: bool = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        _CALL.tokens = self
        try:
            yield
        finally:
            _CALL.tokens = None


class _Call(threading.local):
    tokens: Tokens | None = None


_CALL = _Call()


class RealTokens:
    """Making one marks the graph's layers, or raises `Refusal`. Its values are followed once there is padding."""

    def __init__(self, batch: Batch, checking: Callable[[], AbstractContextManager[None]]) -> None:
        self._batch, self._checking = batch, checking
        self._followed: set[tuple[bool, Fillers]] = set()
        *nodes, output = batch.module.graph.nodes
        if any(mentions(each.meta.get("sizes", ()), batch.length) for each in output.all_input_nodes):
            raise Refusal("its outputs hold values at the padded positions")
        for node in nodes:
            if node.target is functional.linear and node.args and self._holds_tokens(node):
                node.meta[_TOKENS_AT] = 0
            elif node.target is torch.addmm and len(node.args) == 3 and self._is_flat_layer(*node.args):
                node.meta[_TOKENS_AT] = 1
        if not any(_TOKENS_AT in node.meta for node in nodes):
            raise Refusal("it has no linear layer that works token by token")

    def of(self, inputs: Sequence[Any]) -> Tokens | None:
        """None if the call is best left whole. Raises `Refusal` if a padded position could reach the answers."""
        batch = self._batch
        if not batch.fits(inputs):
            return None
        is_real = inputs[batch.leader] != 0
        is_left = bool(is_real[:, -1].sum() > is_real[:, 0].sum())
        is_kept = is_real | ~self._are_usual(inputs, is_real, is_left)[:, None]
        if (~is_kept).sum() < _LEAST_PADDING * is_kept.numel() or (fillers := batch.fillers(inputs, ~is_kept)) is None:
            return None
        if (is_left, fillers) not in self._followed:
            with self._checking():
                self._follow(inputs, is_left, fillers)
            self._followed.add((is_left, fillers))
        flat = is_kept.flatten()
        # A padded position gets a real token's numbers, since zeros could be divided by.
        return Tokens(is_kept.shape, flat.nonzero()[:, 0], (flat.cumsum(0) - 1).clamp(min=0))

    def _are_usual(self, inputs: Sequence[Any], is_real: Tensor, is_left: bool) -> Tensor:
        """Which rows are like those that are followed. Some models take a row of one repeated token for padding."""
        lengths = is_real.sum(1)
        are_usual = (lengths >= LEAST_SIZE) & (is_real == _mask_of(lengths, is_real.shape[1], is_left)).all(1)
        others = [inputs[index] for index in self._batch.tokens if index != self._batch.leader]
        if others:
            are_usual &= torch.stack([(each != each[:, :1]).any(1) for each in others]).any(0)
        return are_usual

    def _follow(self, inputs: Sequence[Any], is_left: bool, fillers: Fillers) -> None:
        """On the start of the call's longest row, under masks from the shortest to a full one."""
        mask = inputs[self._batch.leader]
        width, longest = min(_FOLLOWED_WIDTH, mask.shape[1]), int((mask != 0).sum(1).argmax())
        lengths = torch.tensor([width // 2, LEAST_SIZE, width - 1, width]).clamp(min=LEAST_SIZE)
        padded = self._batch.cut(inputs, Group([longest] * ROWS, width))
        self._batch.pad(padded, _mask_of(lengths, width, is_left), fillers)
        require_padding_unread(self._batch, padded)

    def _holds_tokens(self, node: Any) -> bool:
        sizes = node.meta.get("sizes", ())
        return len(sizes) == 3 and sizes[0] in self._batch.rows and sizes[1] in self._batch.length

    def _is_flat_layer(self, bias: Any, rows: Any, weight: Any) -> bool:
        """As GPT-2's are."""
        if rows.target not in ("view", "reshape") or not self._holds_tokens(rows.args[0]):
            return False
        return bool(rows.meta["sizes"][1] == rows.args[0].meta["sizes"][2] and len(bias.meta["sizes"]) == 1)


def _mask_of(lengths: Tensor, width: int, is_left: bool) -> Tensor:
    mask = torch.arange(width) < lengths[:, None]
    return mask.flip(1) if is_left else mask


def gather_real_tokens(piece: fx.GraphModule) -> None:
    """Rewrites the marked layers. The tokens stay gathered through what lies between two of them."""
    graph = piece.graph
    inside = {node for node in graph.nodes if _TOKENS_AT in node.meta or _is_by_element(node)}
    while True:
        gathered = {node for node in inside if inside.issuperset(node.users)}
        outside = {x for x in inside if _TOKENS_AT not in x.meta and not gathered.issuperset(x.all_input_nodes)}
        if not outside:
            break
        inside -= outside
    for node in [node for node in graph.nodes if node in inside]:
        if (at := node.meta.get(_TOKENS_AT)) is not None and node.args[at] not in gathered:
            with graph.inserting_before(node):
                node.update_arg(at, graph.call_function(gather, (node.args[at],)))
        if node not in gathered:
            with graph.inserting_after(node):
                whole = graph.call_function(spread, (None, len(node.meta["sizes"]) == 2))
            node.replace_all_uses_with(whole)
            whole.update_arg(0, node)
    piece.recompile()


def _is_by_element(node: fx.Node) -> bool:
    given = node.all_input_nodes
    is_alike = bool(given) and all(each.meta.get("sizes") == node.meta.get("sizes", ()) for each in given)
    return node.target in _BY_ELEMENT and is_alike


def gather(values: Tensor) -> Any:
    if (tokens := _CALL.tokens) is None:
        return values
    tokens.were_gathered = True
    return _Gather.apply(values.reshape(-1, values.shape[-1]), tokens.real)  # type: ignore[no-untyped-call]


def spread(values: Tensor, is_flat: bool) -> Any:
    if (tokens := _CALL.tokens) is None:
        return values
    return _Spread.apply(values, tokens, (-1,) if is_flat else tokens.shape)  # type: ignore[no-untyped-call]


class _Gather(torch.autograd.Function):
    """torch's own backward pass would add the rows up one by one."""

    @staticmethod
    def forward(context: Any, values: Tensor, real: Tensor) -> Tensor:
        context.real, context.shape = real, values.shape
        return values.index_select(0, real)

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, None]:
        return slopes.new_zeros(context.shape).index_copy_(0, context.real, slopes), None


class _Spread(torch.autograd.Function):
    """No answer depends on a padded position, so no gradient comes from one."""

    @staticmethod
    def forward(context: Any, values: Tensor, tokens: Tokens, shape: Sequence[int]) -> Tensor:
        context.real = tokens.real
        # The model may write to the result, which autograd allows only if that is no view.
        return values.index_select(0, tokens.places).view(*shape, values.shape[-1]).detach()

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, None, None]:
        return slopes.reshape(-1, slopes.shape[-1]).index_select(0, context.real), None, None
