"""Mean seconds a trial for ResNet-50 training at batch 4: IPEX's hypertune, then tune.

python -m benchmarks.hypertune [TRIALS]
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.helpers import start, stored_trials, write

# As in hypertune's own example: a script that warms up, times its steps and prints the result.
# It skips IPEX's import of transformers as tune's trials do, so that an unrelated package favours neither.
SCRIPT = """import sys, time, torch, torchvision
sys.modules["transformers"] = None
import intel_extension_for_pytorch as ipex
model = torchvision.models.resnet50()
model, optimizer = ipex.optimize(model, optimizer=torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9))
images, labels = torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))
for step in range(3 + 10):
    began = time.time() if step <= 3 else began
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
print("@hypertune {'name': 'seconds'}")
print(time.time() - began)
"""
CONFIGURATION = """tuning: {{strategy: random, max_trials: {trials}}}
hyperparams:
  launcher:
    hp: [ncores_per_instance, disable_iomp, malloc]
    ninstances: [1]
"""

trials = int(sys.argv[1]) if sys.argv[1:] else 10
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    write("train.py", SCRIPT)
    write("conf.yaml", CONFIGURATION.format(trials=trials))
    began = time.monotonic()
    hypertune = [
        sys.executable,
        "-m",
        "intel_extension_for_pytorch.cpu.hypertune",
        "--conf-file",
        "conf.yaml",
        "train.py",
    ]
    subprocess.run(hypertune, check=True, stdout=subprocess.DEVNULL)
    made = len(Path("record.csv").read_text().splitlines()) - 1
    theirs = (time.monotonic() - began) / made

    study = start("--target", "train", "--set", "batch_size=4", "--trials", 50)
    next(line for line in study.stderr if line.startswith(f"[{made + 1}/"))
    study.terminate()
    study.communicate()
    # The first trial also starts the resident baseline, once for the whole study.
    ours = statistics.mean(trial.duration.total_seconds() for trial in stored_trials("resnet50-train")[1 : made + 1])
print(f"{made} trials each: hypertune {theirs:.1f} s, tune {ours:.1f} s, ratio {ours / theirs:.2f}")
