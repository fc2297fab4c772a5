"""The converter's side of a piece: it is exported, and handed to the backend's own converter."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from tuner._runtime.backends.support.rewrites import rewrite
from tuner._runtime.backends.support.shown import require_shown


def convert_piece(job: dict[str, Any], folder: Path) -> None:
    names: dict[str, Any] = {}
    exec(job["code"], names)
    piece = type("Piece", (torch.nn.Module,), {"forward": names["forward"]})().eval()
    for name, tensor in job["constants"].items():
        piece.register_buffer(name, tensor)
    free = [{dim: torch.export.Dim.AUTO for dim, size in enumerate(shape) if size < 0} for shape in job["shapes"]]
    with torch.no_grad():
        program = torch.export.export(piece, tuple(job["example"]), dynamic_shapes=free, strict=False)
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if any(_is_fixed(tensor.shape[dim]) for tensor, dims in zip(inputs, free) for dim in dims):
        raise ValueError("its code holds only for one size of an input")
    require_shown(program.graph)
    rewrite(program.graph, _runtime_of(job["convert"]))
    job["convert"](program, job["shapes"], job["calibration"], folder)


def _runtime_of(convert: Any) -> str:
    """A backend is named after the file that holds its converter."""
    module: str = getattr(convert, "func", convert).__module__
    return module.rpartition(".")[2]


def _is_fixed(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)
