"""Finds the fastest way to run PyTorch on the CPUs at hand.

The public API is `tune`, `Result`, `TuneError`, `apply` and `Workload`. Every name that starts with an underscore is
private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner._api.public import Result, tune
    from tuner._core.errors import TuneError
    from tuner._runtime.api import Workload, apply

__all__ = ["Result", "TuneError", "Workload", "apply", "tune"]
# Every process of a trial imports this package, so each name is loaded when it is first used.
_HOMES = {
    "Result": "_api.public",
    "TuneError": "_core.errors",
    "Workload": "_runtime.api",
    "apply": "_runtime.api",
    "tune": "_api.public",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> "list[str]":
    return [*globals(), *__all__]
