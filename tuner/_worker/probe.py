"""Tells the controller what this interpreter has."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import sys
from importlib import metadata
from typing import Any

from tuner._runtime.backends import BACKENDS
from tuner._runtime.base.linux import cpu_flags
from tuner._worker.deferred_compiler import deferring_compiler

_UNLISTED = ("avx_ne_convert", "amx_fp16", "avx10_2")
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
    _answer({"versions": versions, "prefix": sys.prefix, "flags": cpu_flags(), "changed": changed, "asks": _UNLISTED})


def _unlisted_flags() -> list[str]:
    """The CPU's features that Linux leaves out of /proc/cpuinfo. torch reads them with CPUID."""
    import torch

    if hasattr(torch.cpu, "get_capabilities"):
        return [name for name in _UNLISTED if torch.cpu.get_capabilities().get(name)]
    # Without AVX-512, oneDNN has bf16 kernels only through these conversions.
    converts = torch.backends.cpu.get_cpu_capability() == "AVX2" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return ["avx_ne_convert"] * (converts and "avx512f" not in cpu_flags()) + [
        "amx_fp16"
    ] * torch.cpu._is_amx_fp16_supported()


def _torch() -> None:
    import torch

    from tuner._runtime.backends.ipex import import_ipex

    facts: dict[str, Any] = {"dtypes": [], "unlisted_flags": []}
    with contextlib.suppress(AttributeError, RuntimeError):
        facts["unlisted_flags"] = _unlisted_flags()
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
