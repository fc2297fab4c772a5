"""A model factory, which gets the whole space, backend and dtype included.

tune --target infer --workload examples/factory.py:build
"""

import torch
from torch import nn

from tuner import Workload


def build(batch_size: int = 16) -> Workload:
    model = nn.Sequential(
        *(layer for inputs in (3, 32, 32) for layer in (nn.Conv2d(inputs, 32, 3), nn.BatchNorm2d(32), nn.ReLU())),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
    )
    return Workload(
        model,
        inputs=torch.randn(batch_size, 3, 48, 48),
        targets=torch.randint(10, (batch_size,)),
        loss=nn.CrossEntropyLoss(),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
    )
