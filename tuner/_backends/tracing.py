"""Traces and freezes a model while keeping the way it is called."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.nn import Module
from torch.utils import _pytree as pytree

from tuner._backends.tensors import as_call


def _flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], tuple[Any, list[Any]]]:
    """A call's tensors, and the rest of it: its structure and its other values, with `...` for each tensor."""
    leaves, structure = pytree.tree_flatten((args, dict(sorted(kwargs.items()))))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return tensors, (structure, [... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])


def _rebuild(tensors: Any, form: tuple[Any, list[Any]]) -> Any:
    supply = iter(tensors)
    return pytree.tree_unflatten([next(supply) if leaf is ... else leaf for leaf in form[1]], form[0])


class _Flat(Module):
    """The tracer takes only tensors in and out."""

    def __init__(self, model: Module, input_form: tuple[Any, list[Any]]) -> None:
        super().__init__()
        self.model, self.input_form = model, input_form

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = _rebuild(tensors, self.input_form)
        outputs = self.model(*args, **kwargs)
        self.returns_tensor = isinstance(outputs, torch.Tensor)
        flat, self.output_form = _flatten((outputs,), {})
        return tuple(flat)


class Traced(Module):
    def __init__(self, model: Module, example: Any, *, autocast: bool, onednn_layout: bool) -> None:
        super().__init__()
        args, kwargs = as_call(example)
        tensors, self._input_form = _flatten(args, kwargs)
        flat = _Flat(model, self._input_form).eval()
        if autocast:
            # The casts are in the trace already, and the JIT's own pass would add them again.
            torch._C._jit_set_autocast_mode(False)  # type: ignore[attr-defined]
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            self._frozen = torch.jit.freeze(torch.jit.trace(flat, tuple(tensors), check_trace=False))
            if onednn_layout:
                self._frozen = torch.jit.optimize_for_inference(self._frozen)
        self._output_form = flat.output_form
        self._plain = flat.returns_tensor and len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Flattening costs as much as a small model's whole step.
        if self._plain and len(args) == 1 and not kwargs:
            return self._frozen(args[0])[0]
        tensors, form = _flatten(args, kwargs)
        if form != self._input_form:
            raise ValueError(
                "a traced model must be called with the same arguments as the example given to tuner.apply"
            )
        return _rebuild(self._frozen(*tensors), self._output_form)[0][0]
