"""Cuts a batch of tokens down, so that preparing and checking for free dimensions does not cost whole calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

# Backends choose their kernels by the example's size, so it must not be much smaller than a real call.
_TOKENS = 1024
_CHECKED_ROWS = 3


class Small(NamedTuple):
    example: Sequence[Any]
    # A few rows at their full length, and then fewer and shorter ones.
    checked: list[Sequence[Any]]


def small_inputs(graph: fx.GraphModule, inputs: Sequence[Any]) -> Small | None:
    """There are none without tokens of free sizes."""
    pairs = list(zip(graph.graph.find_nodes(op="placeholder"), inputs))
    if (shape := next((value.shape for node, value in pairs if _holds_tokens(node, value)), None)) is None:
        return None
    rows, tokens = shape
    # Dynamo may give each input symbols of its own.
    free = [(node.meta["sizes"], value) for node, value in pairs if isinstance(value, torch.Tensor) and value.dim()]
    batch = {sizes[0] for sizes, value in free if isinstance(sizes[0], str) and len(value) == rows}
    length = {sizes[1] for sizes, value in free if value.shape == shape and isinstance(sizes[1], str)}

    def cut(rows: int, tokens: int) -> list[Any]:
        return [_cut(*pair, dict.fromkeys(batch, rows) | dict.fromkeys(length, tokens)) for pair in pairs]

    many, few = min(rows, max(_CHECKED_ROWS, _TOKENS // tokens)), min(rows, _CHECKED_ROWS)
    return Small(cut(many, tokens), [cut(few, tokens), cut(max(2, few - 1), max(2, tokens // 3))])


def _holds_tokens(node: fx.Node, value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.dim() != 2 or value.is_floating_point():
        return False
    batch, length = node.meta["sizes"]
    return isinstance(batch, str) and isinstance(length, str) and batch != length


def _cut(node: fx.Node, value: Any, sizes: dict[str, int]) -> Any:
    if not isinstance(value, torch.Tensor):
        return sizes.get(node.meta.get("size", ""), value)
    if not any(size in sizes for size in node.meta["sizes"]):
        return value
    return value[tuple(slice(sizes.get(size)) for size in node.meta["sizes"])].contiguous()
