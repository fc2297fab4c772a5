"""Keeps torch's compiler from being imported for nothing, which would take half of a built-in workload's start.

torchvision, IPEX and torch's optimizers import it whether or not anything is compiled. Only their imports are put off.
Any other gets the real modules, and from then on so do they. A user's own code never runs under this.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Callable

_DYNAMO = "torch._dynamo"
_IMPORTERS = ("torch._compile", "torch.optim.optimizer", "torchvision.ops.", "intel_extension_for_pytorch.")
# It builds kernels for GPUs, and imports setuptools to do so.
_IPEX_BUILDER = "intel_extension_for_pytorch.xpu", "cpp_extension"
_real_import = builtins.__import__


def _unchanged(function: Any = None, *_: object, **__: object) -> Any:
    return function


class _Deferred:
    """Stands for a module, which it imports when it is asked for more than it was given."""

    def __init__(self, module: str, **given: Any) -> None:
        vars(self).update(given, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


# These only leave word for the compiler.
_MARKS = dict.fromkeys(("disable", "graph_break", "allow_in_graph", "register_backend"), _unchanged)
_TORCH = _Deferred("torch", _dynamo=_Deferred(_DYNAMO, **_MARKS))


def _function(module: str, name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(_Deferred(module, **_MARKS), name)(*args, **kwargs)


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    importer = globals.get("__name__", "") if globals else ""
    if (importer, name) == _IPEX_BUILDER:
        return SimpleNamespace()
    if name.startswith((_DYNAMO, "torch._inductor")) and importer.startswith(_IMPORTERS) and _DYNAMO not in sys.modules:
        return SimpleNamespace(**{each: _function(name, each) for each in fromlist}) if fromlist else _TORCH
    return _real_import(name, globals, locals, fromlist, level)


@contextlib.contextmanager
def deferring_compiler() -> Iterator[None]:
    """Around the imports of a workload that is not compiled. An optimizer's, at each step, stay put off afterwards."""
    import torch

    real_compile = torch.compile
    # IPEX decorates some functions for language models as it loads.
    torch.compile = lambda function=None, **_: function or _unchanged  # type: ignore[assignment]
    builtins.__import__ = _import
    try:
        yield
    finally:
        torch.compile = real_compile
