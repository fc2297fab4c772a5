"""Lets Dynamo capture a model that makes tables for each new shape of its input, as detectors do their anchors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import GetItemSource
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lists import SizeVariable
from torch.fx.experimental.symbolic_shapes import DimDynamic


@contextlib.contextmanager
def with_shape_caches() -> Iterator[None]:
    """A shape that the model has kept is left free.

    It would otherwise need a graph for each pair of an earlier and a later shape.
    """
    wrap: Any = VariableBuilder.wrap_listlike
    call: Any = TensorVariable.call_method

    def wrap_listlike(builder: Any, value: Any) -> Any:
        if type(value) is not torch.Size:
            return wrap(builder, value)
        builder.install_guards(GuardBuilder.SEQUENCE_LENGTH)
        builders = [VariableBuilder(builder.tx, GetItemSource(builder.source, index)) for index in range(len(value))]
        sizes = [each.wrap_symint(size, dynamism=DimDynamic.DYNAMIC) for each, size in zip(builders, value)]
        return SizeVariable(sizes, source=builder.source)

    def call_method(tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Dynamo cannot take the number out of a tensor that another is to be filled with."""
        if name != "new_full" or len(args) != 2 or not isinstance(args[1].realize(), TensorVariable):
            return call(tensor, tx, name, args, kwargs)
        number = args[1].realize().call_method(tx, "detach", [], {})
        return call(tensor, tx, "new_zeros", args[:1], kwargs).call_method(tx, "fill_", [number], {})

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(VariableBuilder, "wrap_listlike", wrap_listlike))
        patches.enter_context(mock.patch.object(TensorVariable, "call_method", call_method))
        patches.enter_context(torch._dynamo.config.patch(force_nn_module_property_static_shapes=False))
        yield
