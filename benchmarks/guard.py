"""What the guard adds to a call: the whole path, with a backend that returns at once.

python -m benchmarks.guard
"""

import timeit
from functools import partial

import torch
import torchvision
import transformers

from tuner._backends import BACKENDS
from tuner._backends.interface import Backend
from tuner._backends.support.calls import Call
from tuner._worker.fast_path.check import Check
from tuner._worker.fast_path.install import install
from tuner._worker.options import ModelOptions

OUTPUT = torch.zeros(1)
BACKENDS["idle"] = Backend("idle", lambda source: lambda *args, **kwargs: OUTPUT, bool)
Check.passes = lambda *_, **__: None
TOKENS = {"input_ids": torch.ones(1, 8, dtype=torch.long), "attention_mask": torch.ones(1, 8, dtype=torch.long)}
MODELS = {
    "mlp": (
        torch.nn.Sequential(torch.nn.Linear(784, 400), torch.nn.ReLU(), torch.nn.Linear(400, 10)),
        torch.ones(1, 784),
    ),
    "resnet18": (torchvision.models.resnet18(), torch.ones(1, 3, 32, 32)),
    "DistilBERT": (transformers.DistilBertModel(transformers.DistilBertConfig()), TOKENS),
    "resnet50": (torchvision.models.resnet50(), torch.ones(1, 3, 32, 32)),
}

torch.set_grad_enabled(False)
for name, (model, inputs) in MODELS.items():
    install(model.eval(), inputs, ModelOptions(backend="idle"), None, (), 0.05)
    call = Call.of(inputs)
    assert call.on(model) is OUTPUT
    seconds = min(timeit.repeat(partial(call.on, model), number=1000, repeat=15)) / 1000
    print(f"{name}, {len(model.state_dict())} tensors: {seconds * 1e6:.1f} microseconds a call")
