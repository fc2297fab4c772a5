"""The task's accuracy before and after each lossy setting, for inference and for training the 784-400-10 MLP.

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak), enlarged to 28 x 28.

python -m benchmarks.accuracy
"""

import copy
import os
import statistics

import torch
from sklearn.datasets import load_digits
from torch import nn

import tuner
from tuner._backends import BACKENDS

SEEDS, EPOCHS, BATCH, TRAINING_IMAGES = range(5), 15, 32, 1200
digits = load_digits()
images = nn.functional.interpolate(torch.tensor(digits.images).float()[:, None] / 16, 28, mode="bilinear").flatten(1)
labels = torch.tensor(digits.target)
held_out, truth = images[TRAINING_IMAGES:], labels[TRAINING_IMAGES:]


def applied(settings, *arguments, **options):
    variables = {f"TUNE_{name.upper()}": value for name, value in settings.items()}
    os.environ.update(variables)
    tuner.apply(*arguments, **options)
    for name in variables:
        del os.environ[name]


def trained(seed, **settings):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    applied(settings, model, optimizer=optimizer)
    for _ in range(EPOCHS):
        for batch in torch.randperm(TRAINING_IMAGES).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    # A copy has no fast path, so training is judged by the weights that it left.
    return copy.deepcopy(model).eval()


@torch.no_grad()
def accuracy(model):
    return float((model(held_out).argmax(1) == truth).float().mean())


@torch.no_grad()
def infer(reference, **settings):
    model, calibration = copy.deepcopy(reference), images[:256].split(BATCH)
    applied(settings, model, calibration[0], calibration=calibration)
    got, want = model(held_out), reference(held_out)
    changed = int((got.argmax(1) != want.argmax(1)).sum())
    moved = (got - want).norm() / want.norm()
    print(f"inference, {settings}: {accuracy(model):.2%}; {changed} labels changed; outputs moved {moved:.2%}")


def train(**settings):
    scores = [accuracy(trained(seed, **settings)) for seed in SEEDS]
    print(f"training, {settings}: {statistics.mean(scores):.2%} ({min(scores):.2%} to {max(scores):.2%})", flush=True)


reference = trained(0)
print(f"inference, fp32: {accuracy(reference):.2%} of {len(truth)} images")
for dtype in ("bf16", "fp16", "int8"):
    for name, backend in BACKENDS.items():
        # IPEX refuses fp16 where the CPU lacks it, so that dtype runs only on stock kernels.
        if dtype in backend.dtypes and (dtype != "fp16" or name == "eager"):
            infer(reference, backend=name, dtype=dtype)
train()
train(dtype="bf16")
train(dtype="bf16", backend="compile", fused_optimizer="true")
train(dtype="fp16")
# Last, since it stays on in this process.
train(flush_denormal="true")
infer(reference, flush_denormal="true")
