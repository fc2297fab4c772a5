"""Traces and freezes a piece of a graph with TorchScript. A piece has no branches, so one trace holds for it."""

from __future__ import annotations

from unittest import mock

import torch
from torch.jit import _recursive
from torch.nn import Module

from tuner._runtime.backends.interface import Runner, Source


def traced(piece: Module, source: Source, *, onednn_layout: bool = False) -> Runner:
    if source.dtype in ("bf16", "fp16"):
        # The casts are in the trace already, and the JIT's own pass would add them again.
        torch._C._jit_set_autocast_mode(False)  # type: ignore[attr-defined]
    # TorchScript's own unit keeps every graph, and the weights in it, until the process ends.
    own_unit = mock.patch.object(torch.jit._state, "_python_cu", torch._C.CompilationUnit())
    own_types = mock.patch.object(_recursive, "concrete_type_store", _recursive.ConcreteTypeStore())
    with own_unit, own_types:
        frozen = torch.jit.freeze(torch.jit.trace(piece.eval(), source.example, check_trace=False))
    if onednn_layout:
        frozen = torch.jit.optimize_for_inference(frozen)

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        # Freezing merges equal outputs and folds some into constants, which the caller might then write to.
        return [output.clone() for output in frozen(*tensors)]

    return run
