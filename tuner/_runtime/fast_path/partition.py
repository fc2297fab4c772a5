"""Divides a graph into stages that torch and the backend run in turn."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.fast_path import operators
from tuner._runtime.fast_path.rehearsal import Rehearsal


class Partition:
    """Each node that computes gets a level. Torch runs the even levels, and the backend the odd ones.

    Constants get none, since they are worked out once. Nor do sizes, which each stage works out for itself. Nor
    does what follows from those two alone, such as positions and causal masks, which is remembered for each size.
    """

    def __init__(self, rehearsal: Rehearsal, weights: Iterable[fx.Node], *, captures: bool) -> None:
        self._rehearsal, self._captures, self.facts = rehearsal, captures, rehearsal.facts
        self.module = rehearsal.module
        *self.nodes, self.output = rehearsal.graph.nodes
        self._results = set(self.output.all_input_nodes)
        self.constants: set[fx.Node] = set(weights)
        self.sizes: set[fx.Node] = set()
        self.by_size: dict[fx.Node, None] = {}
        self.levels: dict[fx.Node, int] = {}
        # Why the first node that was worth a backend did not get one.
        self._obstacle: str | None = None
        # The nodes that torch must run, and those that must run before each node.
        self._with_torch: set[fx.Node] = set()
        self._before: dict[fx.Node, set[fx.Node]] = {}
        self.sources = functools.cache(self._sources)
        self._classify()
        self._place_early()
        self._move_late()
        self._require_shared_memory_kept()
        if not any(level % 2 and operators.is_heavy(self.facts[node]) for node, level in self.levels.items()):
            raise Refusal(self._obstacle or "it has no linear layer or convolution for the backend to run")

    def stages(self) -> list[tuple[bool, list[fx.Node]]]:
        """In order: whether the backend runs the stage, and its nodes."""
        by_level = defaultdict(list)
        for node, level in self.levels.items():
            by_level[level].append(node)
        return [
            (bool(level % 2) and any(operators.is_heavy(self.facts[node]) for node in nodes), nodes)
            for level, nodes in sorted(by_level.items())
        ]

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        """The values that the node needs, looking through the sizes that are worked out from them."""
        found: dict[fx.Node, None] = {}
        for each in node.all_input_nodes:
            found.update(dict.fromkeys(self.sources(each) if each in self.sizes else [each]))
        return list(found)

    def _classify(self) -> None:
        changeable = self._rehearsal.written.union(*(self.facts[node].memory for node in self._results))
        for node in self.nodes:
            facts = self.facts[node]
            is_pure = not (facts.is_random or facts.written or facts.is_in_own_mode)
            if node.op in ("placeholder", "get_attr"):
                continue
            if issubclass(facts.kind, (int, float, torch.Size)) and not facts.operators:
                if not node.meta.get("depends_on_values"):
                    self.sizes.add(node)
            elif is_pure and facts.dtypes and not facts.needs_gradient and facts.memory.isdisjoint(changeable):
                others = [each for each in self.sources(node) if each not in self.constants]
                if not others:
                    self.constants.add(node)
                elif all(each in self.by_size or self._is_given_size(each) for each in others) and operators.is_light(
                    facts
                ):
                    self.by_size[node] = None

    def _is_given_size(self, node: fx.Node) -> bool:
        return node.op == "placeholder" and issubclass(self.facts[node].kind, int)

    def _place_early(self) -> None:
        """Gives each node the first level at which it can run."""
        touched: dict[Any, list[fx.Node]] = defaultdict(list)
        made_at: dict[Any, int] = {}
        for block in self._blocks():
            for node in block:
                self._before[node] = self._predecessors(node, touched)
            level = max((self._level_after(each) for node in block for each in self._before[node]), default=0)
            first, facts = block[0], self.facts[block[0]]
            if self._is_member(first):
                level = self.levels.get(first.all_input_nodes[0], level)
            elif reason := operators.obstacle(first, self.facts, captures=self._captures):
                level = self._leave_to_torch(block, level, reason)
            elif self._captures and any(made_at.get(memory) != level | 1 for memory in facts.written):
                level = self._leave_to_torch(block, level, "it writes to tensors that outlive the call")
            elif operators.is_heavy(facts) or operators.lookup(first, facts):
                level |= 1
            for node in block:
                self.levels[node] = level
                inherited = {memory for each in node.all_input_nodes for memory in self.facts[each].memory}
                made_at.update(dict.fromkeys(self.facts[node].memory - inherited, level))

    def _blocks(self) -> list[list[fx.Node]]:
        """Single nodes, except that those which run in a mode of the model's own stay together."""
        blocks: list[list[fx.Node]] = []
        for node in self.nodes:
            if node.op == "placeholder" or node in self.constants or node in self.sizes or node in self.by_size:
                continue
            if blocks and self.facts[node].is_in_own_mode and self.facts[blocks[-1][-1]].is_in_own_mode:
                blocks[-1].append(node)
            else:
                blocks.append([node])
        return blocks

    def _predecessors(self, node: fx.Node, touched: dict[Any, list[fx.Node]]) -> set[fx.Node]:
        """Beside its inputs: what writes to the memory that it uses, what uses that which it writes, and each draw."""
        facts, found = self.facts[node], set(self.sources(node))
        for memory in self._memory_used_by(node) & self._rehearsal.written:
            found.update(each for each in touched[memory] if memory in facts.written | self.facts[each].written)
            touched[memory].append(node)
        if facts.is_random:
            found.update(touched["generator"][-1:])
            touched["generator"].append(node)
        return found

    def _level_after(self, node: fx.Node) -> int:
        """The program may ask for the gradient of a result, so that very tensor must be the one that is used on."""
        level = self.levels.get(node, 0)
        return level + 1 if level % 2 and node in self._results and self.facts[node].needs_gradient else level

    def _leave_to_torch(self, block: list[fx.Node], level: int, reason: str) -> int:
        self._with_torch.update(block)
        if any(operators.is_heavy(self.facts[node]) for node in block):
            self._obstacle = self._obstacle or reason
        return level + level % 2

    def _move_late(self) -> None:
        """Light work joins the backend's stage that needs it. A view that leaves one is torch's, and stays a view."""
        first_need: dict[fx.Node, float] = defaultdict(lambda: float("inf"))
        for node in reversed(list(self.levels)):
            facts, level = self.facts[node], self.levels[node]
            is_movable = node not in self._with_torch and not self._is_member(node) and not facts.is_random
            if is_movable and issubclass(facts.kind, torch.Tensor) and not facts.written:
                is_view = any(facts.memory & self.facts[each].memory for each in node.all_input_nodes)
                if level % 2:
                    self.levels[node] += is_view and first_need[node] > level
                elif first_need[node] == level + 1 and node not in self._results:
                    self.levels[node] += self._memory_used_by(node).isdisjoint(self._rehearsal.written)
            for each in self._before[node]:
                first_need[each] = min(first_need[each], self.levels[node])

    def _require_shared_memory_kept(self) -> None:
        """A backend's outputs share no memory, so a later write to one would miss the others."""
        leaving: dict[Any, set[fx.Node]] = defaultdict(set)
        for node in (*self.levels, self.output):
            for source in self.sources(node):
                if self.levels.get(source, 0) % 2 and self.levels[source] != self.levels.get(node):
                    for memory in self.facts[source].memory:
                        leaving[memory].add(source)
        for node, level in self.levels.items():
            for memory in self.facts[node].written:
                if len({each for each in leaving[memory] if self.levels[each] < level}) > 1:
                    raise Refusal("it writes to memory that several of its tensors share")

    def _memory_used_by(self, node: fx.Node) -> set[Any]:
        return {memory for each in (node, *node.all_input_nodes) for memory in self.facts[each].memory}

    def _is_member(self, node: fx.Node) -> bool:
        """It takes one value out of the several that a node returns."""
        is_item = node.target is operator.getitem and not self.facts[node].is_in_own_mode
        return is_item and issubclass(self.facts[node.all_input_nodes[0]].kind, (tuple, list))
