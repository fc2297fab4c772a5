"""Any torchvision classifier, with random weights."""

from __future__ import annotations

import torch
import torchvision

from tuner._runtime.api import Workload
from tuner._worker.workloads.classifier import classifier, on_generated_data
from tuner._worker.workloads.images import image_loader


def build(name: str, target: str, batch_size: int, data: str | None) -> Workload:
    side = 299 if name == "inception_v3" else 224
    if data is None:
        model = torchvision.models.get_model(name)
        return on_generated_data(model, target, lambda: torch.randn(batch_size, 3, side, side), batch_size, 1000)
    loader, held_out, classes = image_loader(data, side, batch_size, training=target == "train")
    return classifier(torchvision.models.get_model(name, num_classes=max(2, classes)), target, held_out, loader)
