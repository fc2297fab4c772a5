"""Element-wise work, normalisation and matmul on large tensors: memory traffic decides."""

import torch
from torch import nn

from tuner._runtime.api import Workload
from tuner._worker.workloads.classifier import on_generated_data

_ROWS, _WIDTH = 256, 256


class _TensorOps(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.matmul = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        values = self.norm(values * torch.sigmoid(values) + values.square().mul(0.1))
        values = self.matmul(values)
        return (torch.tanh(values) + torch.softmax(values, dim=-1)).mean(1)


def build(target: str, batch_size: int) -> Workload:
    return on_generated_data(_TensorOps(), target, lambda: torch.randn(batch_size, _ROWS, _WIDTH), batch_size, _WIDTH)
