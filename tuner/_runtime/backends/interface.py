"""What a backend must say. The controller reads it too, so a backend imports torch only inside its functions."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    from torch import Tensor
    from torch.fx import GraphModule
    from torch.optim import Optimizer

DTYPES = ("fp32", "bf16", "fp16", "int8")
FLOATS = DTYPES[:3]

# It takes a piece's input tensors, and returns a sequence of its output tensors.
Runner = Callable[..., Any]
_NATIVE_PLACE = re.compile(
    r"(Exception from |Check '.*' (failed )?at |\[ONNXRuntimeError\].* )?\S+\.(cpp|cc|hpp|h):\d+"
)
_PREAMBLE = re.compile(r"FrontEnd API failed with \w+|While validating .*|\[ ?\w+ ?\]")


class Refusal(Exception):
    """This model, or this call, cannot take the fast path. The message says why."""


def gist(error: BaseException) -> str:
    """As much of a library's message as a refusal has room for. Native ones begin with places in their source."""
    text = _NATIVE_PLACE.sub("", str(error).rpartition("Summary:")[2])
    lines = [line.strip(" -:") for line in text.splitlines() if line.strip(" -:")]
    telling = [line for line in lines if not _PREAMBLE.fullmatch(line)] or lines or [""]
    return telling[0][:200].rstrip(".")


@dataclass(frozen=True)
class Kept:
    """Where an int8 model lies, or is to be put."""

    # A folder for the whole graph. For one piece, its file's name without an ending.
    path: Path
    # For a model that is still to be made: a function of the task and of both answers that scores each row, the
    # task, and how much of the score may be lost. Only a graph's last piece has its answers.
    aim: tuple[Callable[..., Tensor], str, float] | None = None


@dataclass(frozen=True)
class Frozen:
    """The state of the weights that a graph is prepared for."""

    # It stands for the graph and for the weights' contents, in any process.
    key: str
    is_current: Callable[[], bool]


@dataclass(frozen=True)
class Source:
    """What a backend works from: a piece of a model's graph, which holds none of the user's objects or code."""

    # The backend's own to change. So are its weights, unless the backend has a runtime of its own and only reads them.
    piece: GraphModule
    example: tuple[Tensor, ...]
    # The inputs' shapes, with -1 for a dimension that varies.
    shapes: list[list[int]]
    dtype: str
    # The weights go on changing and gradients must reach them, as in training. They are then among the inputs.
    live: bool
    frozen: Frozen
    calibration: list[tuple[Tensor, ...]] = field(default_factory=list)
    kept: Kept | None = None
    # How many threads call the runner at once, each with its share of the cores.
    streams: int = 1


@dataclass(frozen=True)
class Operator:
    """One operator that torch's profiler saw."""

    name: str
    dtypes: frozenset[str]
    channels_last: bool
    is_torchscript: bool
    # How many regions that Dynamo has compiled it lies within, itself included.
    compiled_regions: int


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
    # Given a stock layer in fp32 and an input, it makes a kernel for a copy of its weights. A model without
    # convolutions then needs no graph.
    prepare_layer: Callable[[Any, Tensor], Callable[[Tensor], Tensor]] | None = None
    # Several threads can run one of its pieces at once.
    has_streams: bool = False
    # It turns a piece into a graph of its own, whose operators are trusted only with finite fp32 numbers.
    captures: bool = False
    # It has a cache of keys and values of its own, and takes the steps of transformers' `generate`.
    decodes: bool = False
    # Whether this process has had to build what a later start finds on disk.
    has_built: Callable[[], bool] = lambda: False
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
    # It is the fastest on none of the benchmarks' models, and so is searched only where the user names it.
    is_outclassed: bool = False

    @property
    def is_extra(self) -> bool:
        """Whether it needs more than torch."""
        return self.needs_ipex or self.compiles or bool(self.packages)

    @property
    def follows_autocast(self) -> bool:
        """Whether it computes in the precision that the caller's own autocast asks for."""
        return self.trains and not self.prepare_layer

    def widens(self, generates: bool) -> bool:
        """Whether it can run a model in fp32 that is loaded in 16 bits."""
        return bool(self.prepare_layer) or (self.decodes and generates)
