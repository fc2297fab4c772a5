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
    nodes = list(graph.graph.find_nodes(op="placeholder"))
    for node, value in zip(nodes, inputs):
        if isinstance(value, torch.Tensor) and value.dim() == 2 and not value.is_floating_point():
            (batch, length), (rows, tokens) = node.meta["sizes"], value.shape
            if isinstance(batch, str) and isinstance(length, str) and batch != length:
                many, few = min(rows, max(_CHECKED_ROWS, _TOKENS // tokens)), min(rows, _CHECKED_ROWS)
                cuts = {batch: many}, {batch: few}, {batch: max(2, few - 1), length: max(2, tokens // 3)}
                example, *checked = ([_cut(*each, sizes) for each in zip(nodes, inputs)] for sizes in cuts)
                return Small(example, list(checked))
    return None


def _cut(node: fx.Node, value: Any, sizes: dict[str, int]) -> Any:
    if not isinstance(value, torch.Tensor):
        return sizes.get(node.meta.get("size", ""), value)
    if not any(size in sizes for size in node.meta["sizes"]):
        return value
    return value[tuple(slice(sizes.get(size)) for size in node.meta["sizes"])].contiguous()
