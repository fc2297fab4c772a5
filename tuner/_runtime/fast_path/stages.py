"""A stage of a partitioned graph, as torch runs it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tuner._runtime.backends.interface import Backend
from tuner._runtime.backends.support.process import on_one_thread
from tuner._runtime.fast_path import operators
from tuner._runtime.fast_path.partition import Partition

# Values by the name of the node that gives them.
Values = dict[str, Any]
# The least and the greatest number in a tensor, by that name, as far as this call has needed them.
Extremes = dict[str, tuple[float, float]]

_MOST_REMEMBERED_BYTES = 16 << 20
# About what an entry takes beside its tensors' numbers.
_ENTRY_BYTES = 4 << 10
# Up to this many integers, Python finds the extremes sooner than torch does.
_FEW_INTEGERS = 256


def extremes_of(tensor: torch.Tensor) -> tuple[float, float]:
    """Both are NaN if any number is."""
    if not tensor.numel():
        return 0, 0
    if tensor.dtype is torch.int64 and tensor.numel() <= _FEW_INTEGERS:
        numbers = tensor.flatten().tolist()
        return min(numbers), max(numbers)
    least, greatest = torch.aminmax(tensor.detach())
    return least.item(), greatest.item()


class Stage:
    """Nodes that torch runs."""

    def __init__(self, partition: Partition, nodes: list[fx.Node], backend: Backend) -> None:
        inside = set(nodes)
        later = [node for node in (*partition.levels, partition.output) if node not in inside]
        needed = {source for node in later for source in partition.sources(node)}
        self.nodes, self.results = nodes, [node for node in nodes if node in needed]
        self.sources = list(dict.fromkeys(s for node in nodes for s in partition.sources(node) if s not in inside))
        self._reads, self._writes = [node.name for node in self.sources], [node.name for node in self.results]
        graph = fx.Graph()
        copies = {source: graph.placeholder(f"input_{index}") for index, source in enumerate(self.sources)}
        copy_nodes(graph, nodes, copies)
        graph.output(tuple(copies[node] for node in self.results))
        self._forward = fx.GraphModule(partition.module, graph).forward
        is_light = all(operators.is_light(partition.facts[node]) for node in nodes)
        self._threads = on_one_thread if backend.own_runtime and is_light else contextlib.nullcontext

    def run(self, values: Values, extremes: Extremes) -> None:
        with self._threads():
            values.update(zip(self._writes, self._forward(*[values[name] for name in self._reads])))


class RememberedStage(Stage):
    """Nodes whose values follow from the sizes alone."""

    def __init__(self, partition: Partition, backend: Backend) -> None:
        super().__init__(partition, list(partition.by_size), backend)
        self._sizes = [node.name for node in self.sources if node not in partition.constants]
        self._remembered: dict[tuple[int, ...], Values] = {}
        self._bytes = 0

    def run(self, values: Values, extremes: Extremes) -> None:
        sizes = tuple(values[name] for name in self._sizes)
        if known := self._remembered.get(sizes):
            values.update(known)
            return
        super().run(values, extremes)
        results = [values[name] for name in self._writes]
        if all(isinstance(each, torch.Tensor) for each in results):
            size = _ENTRY_BYTES + sum(each.nbytes for each in results)
            if self._bytes + size <= _MOST_REMEMBERED_BYTES:
                self._bytes += size
                # Copies, since a view would count as another way to write to its weight.
                with torch.inference_mode(False):
                    self._remembered[sizes] = {name: each.clone() for name, each in zip(self._writes, results)}


def copy_nodes(graph: fx.Graph, nodes: Sequence[fx.Node], copies: dict[fx.Node, Any]) -> None:
    """Adds the nodes to the graph, with the sizes that they need. `copies` holds the graph's inputs at first."""

    def copy(node: fx.Node) -> Any:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in nodes:
        copy(node)
