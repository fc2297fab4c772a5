"""Runs a function under Dynamo in two separate steps, so that no ordinary call ever compiles."""

from __future__ import annotations

import contextlib
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
import torch._dynamo

# What `run` returns when nothing that was compiled holds for the call. Nothing has happened then.
MISS = object()
_numbers = itertools.count()


def _entry(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISS, None
    # The empty tensor makes sure that there is a graph.
    return function(*args, **kwargs), torch.empty(0)


class Compiled:
    """What Dynamo has compiled for one function. It is dropped with this object."""

    def __init__(self, **options: Any) -> None:
        """The options are `torch.compile`'s."""
        # Dynamo keeps its graphs with the code object and its globals, and what it has learned under the code's name.
        code = _entry.__code__.replace(co_name=f"entry_{next(_numbers)}")
        names = {"torch": torch, "MISS": MISS, "__builtins__": __builtins__, "__name__": __name__}
        self._function, self._options = types.FunctionType(code, names), options
        self._cached = torch._dynamo.run(self._function)
        weakref.finalize(self, _forget, code, names).atexit = False

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._cached(function, args, kwargs)[0]

    def compile_and_run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return torch.compile(self._function, fullgraph=True, **self._options)(function, args, kwargs)[0]


def _forget(code: types.CodeType, names: dict[str, Any]) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)
    for name in names:
        names[name] = None


@contextlib.contextmanager
def marked_free(dimensions: Iterable[tuple[torch.Tensor, int]]) -> Iterator[None]:
    """Dynamo reads the marks from the tensors, which may be the program's own, so they are taken off again."""
    dimensions = list(dimensions)
    before = [(tensor, dict(vars(tensor))) for tensor, _ in dimensions]
    for tensor, dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    try:
        yield
    finally:
        for tensor, attributes in before:
            vars(tensor).clear()
            vars(tensor).update(attributes)
