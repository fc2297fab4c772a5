"""Traced and frozen, with tensors kept in oneDNN's layout between operators."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuner._backends.interface import Backend, Source

if TYPE_CHECKING:
    from torch.nn import Module


def _prepare(source: Source) -> Module:
    from tuner._backends.tracing import Traced

    return Traced(source.convert(source.model), source.example, autocast=source.reduced is not None, onednn_layout=True)


BACKEND = Backend("traced_onednn", _prepare, builds_graph=True, dtypes=("fp32",), chooses_memory_format=True)
