"""Stock PyTorch."""

from __future__ import annotations

from tuner._runtime.backends.interface import Backend, Runner, Source


def _prepare(source: Source) -> Runner:
    from tuner._runtime.backends.support.layers import in_dtype

    return in_dtype(source.piece, source.dtype)


BACKEND = Backend("eager", _prepare, lambda observed: True, trains=True, has_streams=True)
