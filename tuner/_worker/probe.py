"""Tells the controller what this interpreter has."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import sys
from importlib import metadata
from typing import Any

from tuner._backends import BACKENDS
from tuner._core.linux import cpu_flags
from tuner._worker.deferred_compiler import deferring_compiler

_DISTRIBUTIONS = {
    "torch": "torch",
    "ipex": "intel_extension_for_pytorch",
    "torchvision": "torchvision",
    "transformers": "transformers",
    "intel-openmp": "intel-openmp",
    **{name: name for backend in BACKENDS.values() for name in backend.packages},
}


def _answer(facts: dict[str, Any]) -> None:
    print("\nfacts", json.dumps(facts), flush=True)


def _installed() -> None:
    versions = {"python": platform.python_version()}
    for name, distribution in _DISTRIBUTIONS.items():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(distribution)
    changed = [os.stat(entry).st_mtime_ns for entry in sys.path if entry.endswith("-packages") and os.path.isdir(entry)]
    _answer({"versions": versions, "prefix": sys.prefix, "flags": cpu_flags(), "changed": changed})


def _torch() -> None:
    import torch

    from tuner._backends.ipex import import_ipex

    facts: dict[str, Any] = {"dtypes": []}
    for dtype in ("bf16", "fp16"):
        with contextlib.suppress(AttributeError, RuntimeError):
            if getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype}_supported")():
                facts["dtypes"].append(dtype)
    # A torchvision built for another torch fails in many ways.
    with contextlib.suppress(Exception):
        import torchvision

        facts["vision_models"] = torchvision.models.list_models(torchvision.models)
    # Answered twice, because IPEX ends the process when it meets another torch version.
    _answer(facts)
    import_ipex()
    _answer({**facts, "ipex": True})


def main() -> None:
    if sys.argv[1] == "installed":
        _installed()
    else:
        with deferring_compiler():
            _torch()
