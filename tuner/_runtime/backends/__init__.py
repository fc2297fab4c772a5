"""Every backend. Each module describes its own as `BACKEND`."""

from __future__ import annotations

from importlib import import_module

from tuner._runtime.backends.interface import Backend

_MODULES = ("eager", "packed", "ipex", "traced", "traced_onednn", "ipex_traced", "compile", "openvino", "onnxruntime")

BACKENDS: dict[str, Backend] = {name: import_module(f"{__name__}.{name}").BACKEND for name in _MODULES}
