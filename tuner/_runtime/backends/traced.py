"""Traced and frozen by TorchScript."""

from __future__ import annotations

from tuner._runtime.backends.interface import Backend, Runner, Source


def _prepare(source: Source) -> Runner:
    from tuner._runtime.backends.support.layers import in_dtype
    from tuner._runtime.backends.support.tracing import traced

    return traced(in_dtype(source.piece, source.dtype), source)


BACKEND = Backend("traced", _prepare, lambda observed: observed.ran_torchscript, captures=True, is_outclassed=True)
