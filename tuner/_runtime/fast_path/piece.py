"""A stage that the backend runs, for the calls whose values it can be trusted with. Torch runs it for the others."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from tuner._runtime.backends.interface import Frozen, Kept, Refusal, Runner, Source
from tuner._runtime.backends.support.layers import use_channels_last, use_stock_layers
from tuner._runtime.backends.support.process import on_one_thread
from tuner._runtime.backends.support.sandbox import copy_of
from tuner._runtime.backends.support.unfused import keep_unfused
from tuner._runtime.fast_path import operators
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.partition import Partition
from tuner._runtime.fast_path.real_tokens import gather_real_tokens
from tuner._runtime.fast_path.stages import Extremes, Stage, Values, copy_nodes, extremes_of

_LARGEST = torch.finfo(torch.float32).max


class Plan(NamedTuple):
    """How the pieces will be called."""

    # By how many threads at once.
    streams: int
    # The graph's free sizes that will always be the same, by their symbols.
    fixed: Mapping[str, int]


class Piece(Stage):
    def __init__(self, partition: Partition, nodes: list[fx.Node], context: Context, plan: Plan) -> None:
        super().__init__(partition, nodes, context.backend)
        self._context, self._plan, facts = context, plan, partition.facts
        self._needs_finite = context.backend.captures
        self._scanning = on_one_thread if context.backend.own_runtime else contextlib.nullcontext
        variables = [node for node in self.sources if node not in partition.constants]
        self._tensors = [node for node in variables if facts[node].dtypes]
        if not all(issubclass(facts[node].kind, (torch.Tensor, int)) for node in (*variables, *self.results)):
            raise Refusal("the backend would have to take or give something other than tensors")
        # Compiled code has one backward pass for all its results, which gives an unused one's weights zeros, not None.
        if context.backend.compiles and sum(facts[node].needs_gradient for node in self.results) > 1:
            raise Refusal("it has several results that need gradients")
        # A backend takes only tensors, so a size that none of them has is passed as the length of one more.
        known = {size for node in self._tensors for size in node.meta["sizes"]}
        self._lengths = [node for node in variables if not facts[node].dtypes and node.meta["size"] not in known]
        self._forms = [(min(facts[node].dtypes, key=str), facts[node].layout) for node in self.results]
        self._limits = self._limits_of(partition)
        floats = [node for node in self.sources if torch.float32 in facts[node].dtypes]
        has_masks = any(map(operators.mentions_infinity, nodes)) or any(self._is_mask(partition, x) for x in floats)
        risky = [node for node in nodes if operators.may_leave_the_finite(facts[node], has_masks=has_masks)]
        # Of a node that gives several tensors, those that are used.
        found = [each for node in risky for each in (node.users if facts[node].kind is tuple else [node])]
        self._witnesses = set(found) if self._needs_finite else set()
        self._runner: Runner | None = None

    def prepare(
        self, partition: Partition, samples: Sequence[Values], frozen: Frozen, *, live: bool, kept: Kept | None
    ) -> None:
        """The first sample is the example, and the others are for calibration."""
        context, constants = self._context, [node for node in self.sources if node in partition.constants]
        for node in constants:
            if node.name in self._limits and not self._is_within_limits(node.name, samples[0], {}):
                raise Refusal("some of its weights are not finite numbers")
            self._limits.pop(node.name, None)
        written: set[Any] = set()
        for node in reversed(partition.nodes):
            node.meta["is_written_later"] = not written.isdisjoint(partition.facts[node].memory)
            written |= partition.facts[node].written
        take = torch.Tensor.detach if context.backend.own_runtime else copy_of
        piece = self._module({node: take(samples[0][node.name]) for node in constants})
        if not context.backend.own_runtime:
            gather_real_tokens(piece)
            use_stock_layers(piece)
            if context.backend.captures:
                keep_unfused(piece)
        if context.options.channels_last and not context.backend.chooses_memory_format:
            use_channels_last(piece)
        sizes, fixed = [node.meta["sizes"] for node in self._tensors], self._plan.fixed
        shapes = [[size if isinstance(size, int) else fixed.get(size, -1) for size in own] for own in sizes]
        example, *others = (tuple(map(copy_of, self._inputs(sample))) for sample in samples)
        shapes += [[-1]] * len(self._lengths)
        source = Source(piece, example, shapes, context.options.dtype, live, frozen, others, kept, self._plan.streams)
        self._runner = context.backend.prepare(source)

    def run(self, values: Values, extremes: Extremes) -> None:
        outputs = self._by_backend(self._runner, values, extremes) if self._runner else None
        if outputs is None:
            super().run(values, extremes)
        else:
            for name, output, (dtype, layout) in zip(self._writes, outputs, self._forms):
                values[name] = _in_form(output, dtype, layout)

    def _by_backend(self, runner: Runner, values: Values, extremes: Extremes) -> Sequence[torch.Tensor] | None:
        with self._scanning():
            is_safe = all(self._is_within_limits(name, values, extremes) for name in self._limits)
        if not is_safe:
            return None
        outputs: Sequence[torch.Tensor] = runner(*self._inputs(values))
        # A runtime may give the lowest finite number for -inf.
        if self._witnesses and not abs(float(outputs[-1])) < _LARGEST / 2:
            return None
        self._context.note_use(runner)
        return outputs

    def _inputs(self, values: Values) -> list[torch.Tensor]:
        lengths = [torch.empty(values[node.name], dtype=torch.bool) for node in self._lengths]
        return [values[node.name] for node in self._tensors] + lengths

    def _is_within_limits(self, name: str, values: Values, extremes: Extremes) -> bool:
        (least, greatest), (lowest, highest) = extremes.get(name) or extremes_of(values[name]), self._limits[name]
        return lowest <= least and greatest <= highest

    def _limits_of(self, partition: Partition) -> dict[str, tuple[float, float]]:
        """The range that an input must lie in: indices within their table, and for some backends all else finite."""
        limits: dict[str, tuple[float, float]] = {}
        for source in self.sources if self._needs_finite else ():
            if torch.float32 in partition.facts[source].dtypes:
                limits[source.name] = (-math.inf if self._is_mask(partition, source) else -_LARGEST), _LARGEST
        for node in self.nodes:
            if found := operators.lookup(node, partition.facts[node]):
                name, last = found[0].name, found[1] - 1
                limits[name] = 0, min(last, limits.get(name, (0, last))[1])
        return limits

    def _is_mask(self, partition: Partition, source: fx.Node) -> bool:
        """Whether it is only attention's mask, or added to what a softmax takes. There -inf is an ordinary value."""
        facts = partition.facts

        def masks(user: fx.Node) -> bool:
            if operators.is_attention(facts[user]):
                return source not in user.args[:3]
            return facts[user].names == ["add"] and all("_softmax" in facts[each].names for each in user.users)

        return all(masks(user) for user in source.users if user in partition.levels)

    def _module(self, constants: Mapping[fx.Node, torch.Tensor]) -> fx.GraphModule:
        """Its last output, if any node may leave the finite numbers, is finite only if none did."""
        graph = fx.Graph()
        copies: dict[fx.Node, Any] = {}
        sizes: dict[Any, tuple[fx.Node, int]] = {}
        for index, node in enumerate((*self._tensors, *self._lengths)):
            given = graph.placeholder(f"input_{index}")
            own = node.meta["sizes"] if node in self._tensors else [node.meta["size"]]
            sizes = {**{size: (given, dim) for dim, size in enumerate(own)}, **sizes}
            if node in self._tensors:
                copies[node] = given
        for index, node in enumerate(constants):
            copies[node] = graph.get_attr(f"constant_{index}")
            copies[node].meta["sizes"] = constants[node].shape
        for node in self.sources:
            if node not in copies:
                copies[node] = graph.call_method("size", sizes[node.meta["size"]])
        sums = []
        for node in self.nodes:
            copy_nodes(graph, [node], copies)
            if node in self._witnesses:
                sums.append(graph.call_method("sum", (copies[node],)))
        total = [functools.reduce(lambda a, b: graph.call_function(operator.add, (a, b)), sums)] if sums else []
        graph.output((*(copies[node] for node in self.results), *total))
        return fx.GraphModule({f"constant_{index}": x for index, x in enumerate(constants.values())}, graph).eval()


def _in_form(tensor: torch.Tensor, dtype: torch.dtype, layout: tuple[int, ...]) -> torch.Tensor:
    """With the dtype and the order in memory that torch gives it."""
    ordered = tensor.permute(layout)
    if ordered.is_contiguous():
        return tensor.to(dtype)
    return ordered.contiguous().to(dtype).permute([layout.index(dim) for dim in range(len(layout))])
