"""Optimised by IPEX, then traced and frozen."""

from __future__ import annotations

from tuner._runtime.backends.interface import Backend, Runner, Source
from tuner._runtime.backends.ipex import import_ipex, optimized, ran_ipex


def _prepare(source: Source) -> Runner:
    from tuner._runtime.backends.support.tracing import traced

    return traced(optimized(source), source)


BACKEND = Backend(
    "ipex_traced",
    _prepare,
    lambda observed: observed.ran_torchscript and ran_ipex(observed),
    captures=True,
    load=import_ipex,
    needs_ipex=True,
    packs_weights=True,
    chooses_memory_format=True,
)
