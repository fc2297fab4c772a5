"""The public API. Importing it does not import torch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, overload

from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.options import ModelOptions

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

# The start-up hook then leaves the program's models alone.
was_applied = False
# Meanwhile the model is called to check it, and those calls are not the program's.
is_applying = False


@dataclass(frozen=True)
class Workload:
    """What a model factory returns.

    Attributes:
        model: The fp32 model.
        inputs: One batch: a tensor, a tuple of positional arguments or a dict of keyword arguments.
            The first dimension of its first tensor counts the samples.
        targets: The batch's targets, if the loss takes any.
        loss: For training: called as `loss(outputs, targets)`, or `loss(outputs)` without targets.
        optimizer: For training: an optimizer over the model's parameters.
        accuracy: Scores a model, higher being better. It replaces the comparison of outputs with fp32's.
        batches: `(inputs, targets)` pairs to step through again and again, such as a DataLoader.
            They also calibrate int8 and feed the accuracy gate. By default every step uses `inputs`.
        call: One step, if that is not `model(...)`. It is given the model, and then the batch as the model would be.
        unit: The name of one unit of work, such as "page". By default it is a sample or, in generation, a token.
        count: How many units a step has done, called as `count(inputs, outputs)`.
    """

    model: Module
    inputs: Any
    targets: Any = None
    loss: Callable[..., Tensor] | None = None
    optimizer: Optimizer | None = None
    accuracy: Callable[[Module], float] | None = None
    batches: Iterable[tuple[Any, Any]] | None = None
    call: Callable[..., Any] | None = None
    unit: str | None = None
    count: Callable[[Any, Any], int] | None = None


@overload
def apply(model: Module, example: Any = None, *, calibration: Iterable[Any] = ()) -> Module: ...
@overload
def apply(model: Module, example: Any = None, *, optimizer: Optimizer) -> tuple[Module, Optimizer]: ...
def apply(
    model: Module, example: Any = None, *, optimizer: Optimizer | None = None, calibration: Iterable[Any] = ()
) -> Module | tuple[Module, Optimizer]:
    """Give the model the exported dtype, backend and memory format, exactly as the trials did.

    It returns the objects that it was given. Their class, weights, copies and checkpoints are as before: the fast
    path sits beside the model, and is audited against the original for as long as it runs.
    Without the variables of an exported env file, this does nothing.

    Args:
        model: For inference, in eval mode.
        example: One batch, in the form of `Workload.inputs`. With it, inference is prepared now and not at the
            first call. int8 needs it.
        optimizer: For training. The result is then `(model, optimizer)`.
        calibration: Batches that set the int8 ranges. By default, `example`.
    """
    global was_applied, is_applying
    was_applied, options = True, ModelOptions.from_environment()
    if options != ModelOptions():
        from tuner._runtime.fast_path.install import install

        if options.dtype == "int8" and example is None:
            raise ValueError(f"backend {options.backend} with int8 needs an example batch: tuner.apply(model, example)")
        is_applying = True
        try:
            install(model, example, options, optimizer, calibration, Tolerance.from_environment())
        finally:
            is_applying = False
    return model if optimizer is None else (model, optimizer)
