"""Stock PyTorch."""

from __future__ import annotations

from tuner._runtime.backends.interface import DTYPES, Backend, Runner, Source


def _prepare(source: Source) -> Runner:
    from tuner._runtime.backends.support.quantize import in_precision

    return in_precision(source)


BACKEND = Backend("eager", _prepare, lambda observed: True, dtypes=DTYPES, trains=True)
