"""Traced and frozen, with tensors kept in oneDNN's layout between operators."""

from __future__ import annotations

from tuner._runtime.backends.interface import Backend, Runner, Source


def _prepare(source: Source) -> Runner:
    from tuner._runtime.backends.support.tracing import traced

    return traced(source.piece, source, onednn_layout=True)


BACKEND = Backend(
    "traced_onednn",
    _prepare,
    lambda observed: observed.ran_torchscript,
    captures=True,
    dtypes=("fp32",),
    chooses_memory_format=True,
    is_outclassed=True,
)
