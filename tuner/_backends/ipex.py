"""Intel's extension, eager."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from tuner._backends.interface import Backend, Source


def import_ipex() -> Any:
    # The import otherwise starts a compile worker, which takes a core during the measurement.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # It also spends seconds loading transformers, which only a model that has already imported it can need.
    hide_transformers = "transformers" not in sys.modules
    if hide_transformers:
        sys.modules["transformers"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("intel_extension_for_pytorch")
    finally:
        if hide_transformers:
            del sys.modules["transformers"]


def optimize(source: Source) -> Any:
    optimized = import_ipex().optimize(source.model, dtype=source.reduced, optimizer=source.optimizer, inplace=True)
    if source.optimizer is not None:
        optimized, source.optimizer = optimized
    return source.convert(optimized)


BACKEND = Backend("ipex", optimize, import_ipex, trains=True, needs_ipex=True, chooses_memory_format=True)
