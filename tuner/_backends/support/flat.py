"""Graphs take and return only tensors. This keeps the way that the model is called around them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch.utils import _pytree as pytree

from tuner._backends.interface import OutOfScope, Refusal, RuntimeReport
from tuner._backends.support.calls import PLAIN, Call

# A value's structure and its leaves, with `...` for each tensor.
Form = tuple[Any, list[Any]]


def flatten(value: Any) -> tuple[list[torch.Tensor], Form]:
    leaves, structure = pytree.tree_flatten(value)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return tensors, (structure, [... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])


def flatten_call(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], Form]:
    return flatten((tuple(args), dict(sorted(kwargs.items()))))


def _rebuild(tensors: Sequence[Any], form: Form) -> Any:
    supply = iter(tensors)
    return pytree.tree_unflatten([next(supply) if leaf is ... else leaf for leaf in form[1]], form[0])


def _require_plain(form: Form, what: str) -> None:
    for leaf in form[1]:
        if leaf is not ... and not isinstance(leaf, PLAIN):
            raise Refusal(f"its {what} a {type(leaf).__name__}, which a graph cannot hold")


class Flat(torch.nn.Module):
    """The model as a function of the example's tensors."""

    def __init__(self, model: torch.nn.Module, example: Call) -> None:
        super().__init__()
        self.model, self.training = model, False
        tensors, self.input_form = flatten_call(*example)
        _require_plain(self.input_form, "arguments hold")
        self._tensors = tensors
        changed = example.copied()
        given = flatten_call(*changed)[0]
        self.output_form = flatten(changed.on(model))[1]
        _require_plain(self.output_form, "output holds")
        left, form = flatten_call(*changed)
        if form != self.input_form or list(map(id, left)) != list(map(id, given)):
            raise Refusal("it changes its arguments")

    def inputs(self) -> tuple[torch.Tensor, ...]:
        """Copies, since a tracer takes one tensor that is passed twice for one argument."""
        return tuple(tensor.clone() for tensor in self._tensors)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = _rebuild(tensors, self.input_form)
        outputs = flatten(self.model(*args, **kwargs))[0]
        if len(outputs) != self.output_form[1].count(...):
            raise Refusal("its output holds a number that it works out from its inputs")
        return tuple(outputs)


class GraphRunner:
    """Calls a graph as the model is called. The graph raises `OutOfScope` for tensors that it does not hold for."""

    def __init__(
        self,
        flat: Flat,
        graph: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]],
        report: Callable[[], RuntimeReport] | None = None,
    ) -> None:
        self._graph, self._input_form, self._output_form = graph, flat.input_form, flat.output_form
        self._types = [(tensor.dtype, tensor.dim()) for tensor in flat.inputs()]
        self._takes_tensors = self._input_form == flatten_call(flat.inputs(), {})[1]
        self._returns_tensor = self._output_form == flatten(torch.empty(0))[1]
        self.report = report

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: Sequence[torch.Tensor] = args
        # Flattening costs as much as a small model's whole step.
        if kwargs or not self._takes_tensors or not all(type(arg) is torch.Tensor for arg in args):
            tensors, form = flatten_call(args, kwargs)
            if form != self._input_form:
                raise OutOfScope
        if [(tensor.dtype, tensor.dim()) for tensor in tensors] != self._types:
            raise OutOfScope
        outputs = self._graph(tensors)
        return outputs[0] if self._returns_tensor else _rebuild(outputs, self._output_form)
