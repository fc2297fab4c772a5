"""Gives a built-in model's calls their graphs from the records of earlier launches.

Nothing guards what the model's Python reads, and its writes are not replayed. That is safe only for tune's own models.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from tuner._runtime.backends.support import cache
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.backends.support.sandbox import copy_of, outside_inference_mode
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.engine import Unprepared
from tuner._runtime.fast_path.graph import Graph
from tuner._runtime.fast_path.graph_engine import new_capture
from tuner._runtime.fast_path.rehearsal import Rehearsal, rehearse
from tuner._runtime.fast_path.small_inputs import Small
from tuner._worker.stored import record
from tuner._worker.stored.record import Record


class _StoredGraph(Graph):
    """It is prepared and run as in production, from a rehearsal that is already made."""

    def __init__(self, stored: Record, model: Module, context: Context, *, audits: bool) -> None:
        super().__init__(stored.rehearsal.module, context)
        self._rehearsal, self._audits, weights = stored.rehearsal, audits, _weights_of(model)
        self._inputs = [weights[key] if kind == "weight" else key for kind, key in stored.origins]
        self._arguments = [(index, key) for index, (kind, key) in enumerate(stored.origins) if kind == "argument"]

    def inputs_for(self, args: Sequence[Any]) -> list[Any]:
        inputs = list(self._inputs)
        for index, place in self._arguments:
            inputs[index] = args[place]
        return inputs

    def _rehearse(self, inputs: Sequence[Any], weights: list[int]) -> tuple[Small, Rehearsal]:
        return Small(inputs, []), self._rehearsal

    def _audit(self, prepared: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Sequence[Any] | None:
        if self._audits:
            return super()._audit(prepared, inputs, *args, **kwargs)
        prepared.audit.note_checked(self._scan(prepared, inputs)[0])
        return None


class StoredCapture:
    """It stands in for `Capture`, which it falls back on for a graph that cannot be stored."""

    def __init__(self, folder: str, audits: bool, context: Context) -> None:
        self._folder, self._audits, self._context = Path(folder), audits, context
        self._graphs: dict[Any, _StoredGraph] = {}
        self._dynamo: Any = None

    def run(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if graph := self._graphs.get(_kind_of(model, args)):
            # The last is the empty tensor that `Compiled` adds.
            *outputs, _ = graph(*graph.inputs_for(args))
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        if self._dynamo is None:
            raise Unprepared
        return self._dynamo.run(model, args, kwargs)

    def find(self, model: Module, call: Call) -> tuple[Graph, Sequence[Any]] | None:
        if graph := self._graphs.get(_kind_of(model, call.args)):
            return graph, graph.inputs_for(call.args)
        return self._dynamo.find(model, call) if self._dynamo else None

    def capture(self, model: Module, call: Call) -> tuple[Graph, Sequence[Any]]:
        kind = _kind_of(model, call.args)
        file = self._folder / cache.key(repr(kind), bool(self._context.int8_folder))
        if file.exists():
            stored = record.load(file)
            self._context.prepare_seconds += stored.seconds
        else:
            began, self._dynamo = time.monotonic(), self._dynamo or new_capture(self._context)
            captured, inputs = self._dynamo.capture(model, call)
            origins = _origins_of(inputs, model, call)
            if origins is None or captured.module.graph.find_nodes(op="get_attr", sort=False):
                return captured, inputs
            with outside_inference_mode():
                rehearsal = rehearse(captured.module, list(map(copy_of, inputs)))
            record.save(Record(rehearsal, origins, time.monotonic() - began), file)
            # Every launch then runs the very same thing.
            stored = record.load(file)
        graph = self._graphs[kind] = _StoredGraph(stored, model, self._context, audits=self._audits)
        return graph, graph.inputs_for(call.args)


def _kind_of(model: Module, args: Sequence[Any]) -> tuple[Any, ...]:
    return model.training, torch.is_grad_enabled(), *(each.shape for each in args)


def _weights_of(model: Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _origins_of(inputs: Sequence[Any], model: Module, call: Call) -> list[tuple[str, Any]] | None:
    """None if one of the inputs could not be found again."""
    known: dict[int, tuple[str, Any]] = {id(weight): ("weight", name) for name, weight in _weights_of(model).items()}
    known |= {id(tensor): ("argument", place) for place, tensor in enumerate(call.args)}
    known |= {id(size): ("size", size) for size in inputs if isinstance(size, int)}
    return [known[id(each)] for each in inputs] if all(id(each) in known for each in inputs) else None
