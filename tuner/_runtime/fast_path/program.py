"""A graph as the backend and torch run it between them, for one state of the weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from tuner._runtime.backends.interface import Frozen, Kept, Refusal
from tuner._runtime.backends.support.conversions import Converting
from tuner._runtime.backends.support.layers import nodes_in
from tuner._runtime.backends.support.sandbox import Sandbox, copy_of
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.partition import Partition
from tuner._runtime.fast_path.piece import Piece, Plan
from tuner._runtime.fast_path.rehearsal import Rehearsal
from tuner._runtime.fast_path.stages import Extremes, RememberedStage, Stage, Values, copy_nodes

# Each piece is converted and loaded on its own, and each border between two stages costs a copy.
_MOST_PIECES = 32


class Program:
    def __init__(
        self,
        rehearsal: Rehearsal,
        samples: Sequence[Sequence[Any]],
        frozen: list[int],
        state: Frozen,
        context: Context,
        *,
        live: bool,
        plan: Plan,
        kept: Kept | None = None,
    ) -> None:
        """`samples` are the graph's inputs for the example and for calibration. Those at `frozen` are constants."""
        inputs = list(rehearsal.graph.find_nodes(op="placeholder"))
        self._names = [node.name for node in inputs]
        self.written, self.frozen = written_inputs(rehearsal), frozen
        self.is_pure = not (self.written or rehearsal.is_random)
        partition = Partition(rehearsal, [inputs[index] for index in self.frozen], captures=context.backend.captures)
        self._stages: list[Stage] = [RememberedStage(partition, context.backend)] if partition.by_size else []
        self._stages += [
            Piece(partition, nodes, context, plan) if for_backend else Stage(partition, nodes, context.backend)
            for for_backend, nodes in partition.stages()
        ]
        pieces = [stage for stage in self._stages if isinstance(stage, Piece)]
        if len(pieces) > _MOST_PIECES and (context.backend.captures or context.backend.compiles):
            raise Refusal(f"what torch must run would cut its graph into {len(pieces)} pieces")
        self._sources_of_results = [node.name for node in partition.sources(partition.output)]
        self._results = _function_of(partition.sources(partition.output), partition.output.args[0])
        self._constants = self._work_out_constants(partition, inputs, samples[0])
        values = [self._values_up_to(pieces[-1], sample) for sample in samples]
        conversion = None
        for index, piece in enumerate(pieces):
            own = kept and Kept(kept.path / f"piece-{index}", kept.aim if piece is pieces[-1] else None)
            try:
                piece.prepare(partition, values, replace(state, key=f"{state.key}-{index}"), live=live, kept=own)
            # All the pieces are asked for. The last one's exception stands for the earlier ones too.
            except Converting as converting:
                conversion = converting.with_traceback(None)
        if conversion:
            raise conversion

    def run(self, inputs: Sequence[Any], extremes: Extremes) -> Sequence[Any]:
        values = dict(zip(self._names, inputs), **self._constants)
        for stage in self._stages:
            stage.run(values, extremes)
        results: Sequence[Any] = self._results(*[values[name] for name in self._sources_of_results])
        return results

    def _work_out_constants(self, partition: Partition, inputs: list[fx.Node], example: Sequence[Any]) -> Values:
        """Each is a copy, since a view would count as another way to write to its weight."""
        used = partition.constants & {source for stage in self._stages for source in stage.sources}
        nodes = [node for node in partition.nodes if node in used and node.op != "placeholder"]
        values = _function_of(inputs, nodes)(*example)
        return {node.name: torch.utils._pytree.tree_map(copy_of, value) for node, value in zip(nodes, values)}

    def _values_up_to(self, last: Stage, inputs: Sequence[Any]) -> Values:
        """What the stages up to this one are given."""
        own = [copy_of(value) if index in self.written else value for index, value in enumerate(inputs)]
        values = dict(zip(self._names, own), **self._constants)
        with Sandbox():
            for stage in self._stages[: self._stages.index(last)]:
                stage.run(values, {})
        return values


def written_inputs(rehearsal: Rehearsal) -> list[int]:
    """The places of the inputs that the graph writes to."""
    inputs = rehearsal.graph.find_nodes(op="placeholder")
    return [index for index, node in enumerate(inputs) if rehearsal.facts[node].memory & rehearsal.written]


def _function_of(inputs: Sequence[fx.Node], results: Any) -> Any:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    copy_nodes(graph, nodes_in(results), copies)
    graph.output(fx.node.map_arg(results, copies.__getitem__))
    return fx.GraphModule({}, graph).forward
