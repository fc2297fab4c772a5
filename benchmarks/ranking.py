"""Every backend that needs no compiler on one model, in fp32 with a batch of four, in shuffled turns of one process.

python -m benchmarks.ranking KIND:NAME
"""

import copy
import itertools
import os
import random
import statistics
import sys
import time

import torch

from tuner._backends import BACKENDS
from tuner._backends.support.calls import Call
from tuner._core.tolerance import Tolerance
from tuner._host.detect import detect
from tuner._worker import workloads
from tuner._worker.fast_path.audit import Audit
from tuner._worker.fast_path.install import install
from tuner._worker.options import ModelOptions
from tuner._worker.protocol import WorkloadSpec

ROUNDS, PAUSE_SECONDS = 12, 0.05

os.environ |= {"TUNE_BATCH_SIZE": "4", "TUNE_CHANNELS_LAST": "true"}
Audit.is_due = lambda _: False
torch.set_grad_enabled(False)
print(detect().describe())
described = sys.argv[1]
work = workloads.load(WorkloadSpec(*described.split(":"), None, None, "infer", None))()
calls = [Call.of(inputs) for inputs, _ in itertools.islice(work.batches, 4)]
models = {"stock": work.model.eval()}
# Importing IPEX changes TorchScript, so its backends come last.
for name in sorted((name for name in BACKENDS if name != "compile"), key=lambda name: BACKENDS[name].needs_ipex):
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
gains = {name: statistics.median(map(float.__truediv__, times["stock"], own)) for name, own in times.items()}
print(described, ", ".join(f"{name} {gain:.2f}x" for name, gain in gains.items()), flush=True)
