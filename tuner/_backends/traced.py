"""Traced and frozen by TorchScript."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuner._backends.interface import DTYPES, Backend, Source

if TYPE_CHECKING:
    from torch.nn import Module


def _prepare(source: Source) -> Module:
    from tuner._backends.tracing import Traced

    return Traced(
        source.convert(source.model), source.example, autocast=source.reduced is not None, onednn_layout=False
    )


BACKEND = Backend("traced", _prepare, builds_graph=True, dtypes=DTYPES)
