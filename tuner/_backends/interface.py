"""What a backend must say. The controller reads it too, so a backend imports torch only inside its functions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

    from tuner._backends.support.calls import Call

DTYPES = ("fp32", "bf16", "fp16", "int8")
FLOATS = DTYPES[:3]

# It is called as the model is.
Runner = Callable[..., Any]


class Refusal(Exception):
    """This model, or this call, cannot take the fast path. The message says why."""


class OutOfScope(Exception):
    """A captured graph does not hold for this call. Nothing has been changed, so the call can be made another way."""


@dataclass(frozen=True)
class Source:
    """What a backend works from."""

    # A copy that shares the user's weights. Its modules may be changed, but its tensors may not be written to.
    model: Module
    example: Call
    dtype: str
    # The weights go on changing and gradients must reach them, as in training.
    live: bool
    # Calls that came before the example, which show what dimensions vary.
    earlier: list[Call] = field(default_factory=list)
    calibration: list[Call] = field(default_factory=list)


@dataclass(frozen=True)
class Operator:
    """One operator that torch's profiler saw."""

    name: str
    dtypes: frozenset[str]
    channels_last: bool
    is_torchscript: bool


@dataclass(frozen=True)
class RuntimeReport:
    """What a runtime outside torch says of the graph that it has just run. A runner gives it from `report()`."""

    runtime: str
    threads: int
    # The precision of each linear and convolution layer.
    layers: list[str]


@dataclass(frozen=True)
class Observed:
    """What ran during one step."""

    operators: list[Operator]
    reports: list[RuntimeReport]

    @property
    def ran_torchscript(self) -> bool:
        return any(operator.is_torchscript for operator in self.operators)

    def ran(self, *parts: str) -> bool:
        return any(part in operator.name for operator in self.operators for part in parts)


@dataclass(frozen=True)
class Backend:
    name: str
    prepare: Callable[[Source], Runner]
    # Whether a step shows this backend at work.
    recognise: Callable[[Observed], bool]
    # Imports what it needs, so that a trial can tell importing from preparing.
    load: Callable[[], object] = lambda: None
    dtypes: tuple[str, ...] = FLOATS
    trains: bool = False
    # Replaces the optimizer's update with its own.
    prepare_optimizer: Callable[[Optimizer], None] | None = None
    # It runs a graph in place of the model's Python, so each form of call is captured and each shape is checked.
    captures: bool = False
    # It needs a C++ compiler, and may take minutes.
    compiles: bool = False
    needs_ipex: bool = False
    # The distributions that the extra of the backend's name installs.
    packages: tuple[str, ...] = ()
    chooses_memory_format: bool = False
    # It lays the weights out for oneDNN, and so runs only the dtypes that oneDNN has on this CPU.
    packs_weights: bool = False
    # It has kernels and threads of its own, which OpenMP's and oneDNN's variables do not reach.
    own_runtime: bool = False
    needs_system_malloc: bool = False
