"""A captured graph and its rehearsal in a file, which only the processes of one study write and read."""

from __future__ import annotations

import io
import os
import pickle
import pkgutil
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from tuner._runtime.fast_path.rehearsal import Rehearsal


@dataclass(frozen=True)
class Record:
    rehearsal: Rehearsal
    # Where each of the graph's inputs comes from: a weight's name, a tensor's place in the call, or a fixed size.
    origins: list[tuple[str, Any]]
    # What importing Dynamo, capturing and rehearsing took. Production spends that at each start.
    seconds: float


class _Pickler(pickle.Pickler):
    """torch would pickle a graph as its code and trace that again, which loses the notes and the writes in place."""

    def persistent_id(self, value: Any) -> str | None:
        return value.name if isinstance(value, fx.Node) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, StorageWeakRef):
            return int, (value.cdata,)
        if hasattr(value, "overloadpacket"):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        # torch makes some of its functions inside others, and gives them their public name afterwards.
        if isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__:
            return pkgutil.resolve_name, (f"{value.__module__}:{value.__name__}",)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.nodes: dict[str, fx.Node] = {}

    def persistent_load(self, name: str) -> fx.Node:
        return self.nodes[name]


def save(record: Record, file: Path) -> None:
    """Several processes may do so at once."""
    rehearsal, draft = record.rehearsal, file.with_suffix(f".{os.getpid()}")
    with draft.open("wb") as stream:
        pickler = _Pickler(stream)
        for node in rehearsal.graph.nodes:
            pickler.dump((node.op, node.target, node.args, node.kwargs, node.name, node.meta))
        pickler.dump((rehearsal.facts, rehearsal.outputs, record.origins, record.seconds))
    draft.replace(file)


def load(file: Path) -> Record:
    unpickler, graph, op = _Unpickler(file.read_bytes()), fx.Graph(), ""
    while op != "output":
        op, target, args, kwargs, name, meta = unpickler.load()
        unpickler.nodes[name] = node = graph.create_node(op, target, args, kwargs, name)
        node.meta = meta
    facts, outputs, origins, seconds = unpickler.load()
    return Record(Rehearsal(fx.GraphModule(torch.nn.Module(), graph), facts, outputs), origins, seconds)
