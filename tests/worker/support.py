"""Models and helpers for the tests that change a model in this process. They also run on the newest torch."""

from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch import nn

from tuner._runtime.backends import BACKENDS
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.audit import Audit
from tuner._runtime.fast_path.install import install
from tuner._runtime.options import ModelOptions
from tuner._worker import observe

has_bf16 = pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="this CPU has no bf16 kernels")


def require(backend):
    needed = ["intel_extension_for_pytorch"] * BACKENDS[backend].needs_ipex + list(BACKENDS[backend].packages)
    if missing := [name for name in needed if not find_spec(name)]:
        pytest.skip(f"{missing[0]} is not installed")


def fast(model, example=None, optimizer=None, calibration=(), tolerance=0.05, **options):
    require(options.get("backend", "eager"))
    allowed = Tolerance(tolerance, is_lossy=options.get("dtype", "fp32") != "fp32")
    return install(model, example, ModelOptions(**options), optimizer, calibration, allowed)


def observed(context, step):
    observe.CONTEXTS[:] = [context]
    observation = observe.Observation()
    observation.start()
    with mock.patch.object(Audit, "is_due", return_value=False):
        step()
    observation.stop()
    return observation.fast_path()


def error(got, want):
    return float((got.detach() - want.detach()).norm() / want.detach().norm())


def mlp(width=16):
    return nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 4))


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Linear(16, 8)

    def forward(self, images, scale=1.0):
        features = self.features(images)
        return {"logits": self.head(features.mean((2, 3))) * scale, "features": features}

    def describe(self):
        return "mine"


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.body = nn.Embedding(50, 16), mlp()

    def forward(self, tokens, mask):
        return (self.body(self.words(tokens)) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def text(length, padding=0):
    mask = torch.ones(4, length, dtype=torch.long)
    mask[1:, length - padding :] = 0
    return {"tokens": torch.randint(50, (4, length)), "mask": mask}
