"""What the built-in classifiers share: SGD with momentum on cross-entropy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

import torch

from tuner._runtime.api import Workload
from tuner._runtime.backends.support.calls import samples_in

_GENERATED_BATCHES = 4


def classifier(model: torch.nn.Module, target: str, held_out: Any, batches: Iterable[tuple[Any, Any]]) -> Workload:
    """`held_out` is the accuracy gate's batch, which int8 is not calibrated on."""
    if target != "train":
        return Workload(model, held_out, batches=batches)
    # Without weight decay the momentum of dead units decays into denormals, and a long-lived baseline slows down.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)
    labels = torch.arange(samples_in(held_out)) % 2
    return Workload(model, held_out, labels, loss=_cross_entropy, optimizer=optimizer, batches=batches)


def on_generated_data(
    model: torch.nn.Module, target: str, generate: Callable[[], Any], size: int, classes: int
) -> Workload:
    batches = [(generate(), torch.randint(classes, (size,))) for _ in range(_GENERATED_BATCHES)]
    return classifier(model, target, generate(), batches)


def _cross_entropy(outputs: Any, labels: torch.Tensor) -> torch.Tensor:
    # GoogLeNet and Inception add auxiliary heads in training; every head needs a gradient.
    heads = outputs if isinstance(outputs, tuple) else (outputs,)
    return torch.stack([torch.nn.functional.cross_entropy(head, labels) for head in heads]).sum()
