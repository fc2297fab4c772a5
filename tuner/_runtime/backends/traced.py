"""Traced and frozen by TorchScript."""

from __future__ import annotations

from tuner._runtime.backends.interface import DTYPES, Backend, Runner, Source


def _prepare(source: Source) -> Runner:
    from tuner._runtime.backends.support.quantize import in_precision
    from tuner._runtime.backends.support.tracing import traced

    return traced(in_precision(source), source)


BACKEND = Backend(
    "traced", _prepare, lambda observed: observed.ran_torchscript, captures=True, dtypes=DTYPES, is_outclassed=True
)
