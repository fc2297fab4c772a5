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
from tuner._core.tolerance import Tolerance
from tuner._worker.fast_path import graph
from tuner._worker.fast_path.audit import Audit
from tuner._worker.fast_path.install import install
from tuner._worker.options import ModelOptions


def idle(source):
    outputs = source.piece(*source.example)
    return lambda *_: outputs


BACKENDS["idle"] = Backend("idle", idle, bool, captures=True)
Audit.is_due = lambda _: False
graph.small_inputs = lambda *_: []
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
    context = install(model.eval(), inputs, ModelOptions(backend="idle"), None, (), Tolerance(None, is_lossy=False))
    call = Call.of(inputs)
    seconds = min(timeit.repeat(partial(call.on, model), number=1000, repeat=15)) / 1000
    assert context.uses > 15000 and not context.refusals
    print(f"{name}, {len(model.state_dict())} tensors: {seconds * 1e6:.1f} microseconds a call")
