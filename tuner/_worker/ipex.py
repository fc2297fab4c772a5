"""Imports IPEX without its costly side effects."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any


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
