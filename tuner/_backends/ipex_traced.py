"""Optimised by IPEX, then traced and frozen."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuner._backends.interface import Backend, Source
from tuner._backends.ipex import import_ipex, optimize

if TYPE_CHECKING:
    from torch.nn import Module


def _prepare(source: Source) -> Module:
    from tuner._backends.tracing import Traced

    return Traced(optimize(source), source.example, autocast=source.reduced is not None, onednn_layout=False)


BACKEND = Backend(
    "ipex_traced", _prepare, builds_graph=True, load=import_ipex, needs_ipex=True, chooses_memory_format=True
)
