"""Every backend that needs no compiler, in fp32 with a batch of four, in shuffled turns of one process for each model.

python -m benchmarks.ranking
"""

import copy
import itertools
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.tables import store, this_machine
from tuner._runtime.backends import BACKENDS
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.audit import Audit
from tuner._runtime.fast_path.install import install
from tuner._runtime.options import ModelOptions
from tuner._worker import workloads
from tuner._worker.protocol import WorkloadSpec

ROUNDS, PAUSE_SECONDS = 12, 0.05

MODELS = {
    "ResNet-50": "vision:resnet50",
    "DistilBERT": "hf:distilbert/distilbert-base-uncased",
    "ViT-base": "hf:google/vit-base-patch16-224",
}
# Importing IPEX changes TorchScript, so its backends come last, and each model has a new process.
NAMES = sorted((name for name in BACKENDS if name != "compile"), key=lambda name: BACKENDS[name].needs_ipex)


def gains_of(described):
    os.environ.update(TUNE_BATCH_SIZE="4", TUNE_CHANNELS_LAST="true")
    Audit.is_due = lambda _: False
    torch.set_grad_enabled(False)
    work = workloads.load(WorkloadSpec(*described.split(":"), None, None, "infer", None))()
    calls = [Call.of(inputs) for inputs, _ in itertools.islice(work.batches, 4)]
    models = {"stock": work.model.eval()}
    for name in NAMES:
        BACKENDS[name].load()
        models[name], options = copy.deepcopy(work.model), ModelOptions(backend=name, channels_last=True)
        context = install(models[name], None, options, None, (), Tolerance(None, is_lossy=False))
        for call in calls:
            call.on(models[name])
            call.on(models[name])
        assert context.uses and not context.refusals, name
    times = {name: [] for name in models}
    for turn in range(ROUNDS):
        for name in random.sample(list(models), len(models)):
            time.sleep(PAUSE_SECONDS)
            began = time.perf_counter()
            calls[turn % len(calls)].on(models[name])
            times[name].append(time.perf_counter() - began)
    return [f"{statistics.median(map(float.__truediv__, times['stock'], times[name])):.2f}x" for name in NAMES]


if __name__ == "__main__":
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        rows = [[name, *gains] for name, gains in zip(MODELS, pool.map(gains_of, MODELS.values()), strict=True)]
    store("ranking", this_machine("torch"), ["", *(f"`{name}`" for name in NAMES)], rows)
