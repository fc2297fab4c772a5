"""Captures a model with torch.export, for the runtimes outside torch. It refuses control flow that depends on data."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tuner._backends.interface import OutOfScope, Source
from tuner._backends.support import cache
from tuner._backends.support.flat import Flat, flatten_call

# As many shapes as the guard keeps kinds of call.
_REMEMBERED_SHAPES = 4096


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Exporters print pages when they fail. The refusal says why in one line."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


class Exported:
    def __init__(self, source: Source) -> None:
        self.flat = Flat(source.model, source.example)
        inputs = self.flat.inputs()
        free = tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) or None for dims in _varying(self.flat, source))
        with quietly():
            self.program = torch.export.export(
                self.flat, inputs, dynamic_shapes=(free,) if any(free) else None, strict=False
            )
        names = set(self.program.graph_signature.user_inputs)
        shapes = [node.meta["val"].shape for node in self.program.graph.nodes if node.name in names]
        self._sizes = [size for shape in shapes for size in shape]
        # With -1 for a free dimension.
        self.shapes = [[size if isinstance(size, int) else -1 for size in shape] for shape in shapes]
        self.holds = _Scope(self._sizes)

    def require_scope(self, tensors: Sequence[torch.Tensor]) -> None:
        if not self.holds(tensors):
            raise OutOfScope

    def key(self, *more: Any) -> str:
        """The graph as captured holds all that the model's code and attributes did, so no source file is needed."""
        tensors = {**self.program.state_dict, **self.program.constants}
        # Functions among a graph's arguments print with their address.
        code = [re.sub(r" at 0x\w+", "", part.code) for part in self.program.graph_module.modules()]
        return cache.key(
            code, self.shapes, list(map(str, self._sizes)), [x.dtype for x in self.flat.inputs()], tensors, *more
        )


class _Scope:
    """The shapes that the export holds for. Other runtimes take a free dimension for wholly free, which it is not."""

    def __init__(self, sizes: list[Any]) -> None:
        self._sizes = [size if isinstance(size, int) else size.node.expr for size in sizes]
        symbolic = [size for size in sizes if not isinstance(size, int)]
        solver = symbolic[0].node.shape_env if symbolic else None
        self._conditions = [solver.replace(guard.expr) for guard in solver.guards] if solver else []
        self._ranges = dict(solver.var_to_range) if solver else {}
        self._holds = functools.lru_cache(_REMEMBERED_SHAPES)(self._evaluate)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._holds(tuple(size for tensor in tensors for size in tensor.shape))

    def _evaluate(self, actual: tuple[int, ...]) -> bool:
        values = {size: number for size, number in zip(self._sizes, actual) if getattr(size, "is_Symbol", False)}
        return (
            all((size if isinstance(size, int) else size.subs(values)) == n for size, n in zip(self._sizes, actual))
            and all(number in self._ranges[symbol] for symbol, number in values.items())
            and all(condition.subs(values) == True for condition in self._conditions)  # noqa: E712 (it may be neither)
        )


def _varying(flat: Flat, source: Source) -> list[list[int]]:
    """A graph of fixed shapes is faster, so a dimension is left free only once it has changed. Tokens always do."""
    earlier = [tensors for tensors, form in (flatten_call(*call) for call in source.earlier) if form == flat.input_form]
    varying = []
    for index, tensor in enumerate(flat.inputs()):
        shapes = [tensors[index].shape for tensors in earlier if tensors[index].dim() == tensor.dim()]
        are_tokens = not tensor.is_floating_point() and tensor.dim() == 2
        varying.append(
            [dim for dim, size in enumerate(tensor.shape) if are_tokens or any(s[dim] != size for s in shapes)]
        )
    return varying
