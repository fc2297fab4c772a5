"""A 784-400-10 perceptron: so small that overheads decide."""

import torch
from torch import nn

from tuner._runtime.api import Workload
from tuner._worker.workloads.classifier import on_generated_data


def build(target: str, batch_size: int) -> Workload:
    model = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 10))
    return on_generated_data(model, target, lambda: torch.randn(batch_size, 784), batch_size, 10)
