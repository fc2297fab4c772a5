"""What a backend must say. The controller reads it too, so a backend imports torch only inside its functions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    import torch
    from torch.nn import Module
    from torch.optim import Optimizer

DTYPES = ("fp32", "bf16", "fp16", "int8")
FLOATS = DTYPES[:3]


@dataclass
class Source:
    """The model that a backend works on."""

    model: Module
    optimizer: Optimizer | None
    example: Any
    reduced: torch.dtype | None
    # Makes the model convert its inputs and outputs. A backend calls it before it captures the model.
    convert: Callable[[Module], Module]


@dataclass(frozen=True)
class Backend:
    name: str
    prepare: Callable[[Source], Module]
    # Imports what it needs, so that a trial can tell importing from preparing.
    load: Callable[[], object] = lambda: None
    dtypes: tuple[str, ...] = FLOATS
    trains: bool = False
    # It works from an example call, and its first runs still optimise.
    builds_graph: bool = False
    # It needs a C++ compiler, and may take minutes.
    compiles: bool = False
    needs_ipex: bool = False
    chooses_memory_format: bool = False
