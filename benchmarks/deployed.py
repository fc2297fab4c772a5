"""Is the deployed gain the reported one? A script times itself under `tune run` and without, in turns.

python -m benchmarks.deployed                 tunes the allocation-heavy script first
python -m benchmarks.deployed RESNET50.env    takes the export of `tune --target infer`, through tuner.apply
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.helpers import TUNE, tune_json, write
from tuner._deploy import envfile

PAIRS = 5
ALLOCATING = """import sys, time, torch
from torch import nn
model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.Sigmoid()).eval()
images = torch.randn(8, 3, 224, 224)  # Activations of 51 MB.
"""
RESNET50 = """import sys, time, torch, torchvision, tuner
images = torch.randn(4, 3, 224, 224)
model = tuner.apply(torchvision.models.resnet50().eval(), images)
"""
# All instances time the same stretch of the clock, which the caller names.
TIMING = """with torch.no_grad():
    start = float(sys.argv[1])
    while time.time() < start:
        model(images)
    began, samples = time.time(), 0
    while time.time() < start + float(sys.argv[2]):
        model(images)
        samples += len(images)
sys.stdout.write(f"{samples / (time.time() - began)}\\n")
"""


def throughput(launcher, start_up):
    printed = subprocess.check_output(
        [*launcher, sys.executable, "script.py", str(time.time() + start_up), "3"], stderr=subprocess.DEVNULL
    )
    return sum(map(float, printed.split()))


env_file = Path(sys.argv[1]).absolute() if sys.argv[1:] else None
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    write("script.py", (RESNET50 if env_file else ALLOCATING) + TIMING)
    start_up = 12 if env_file else 4
    env_file = env_file or Path(
        tune_json("--steps", "--trials", 6, "--", sys.executable, "script.py", "0", "1e12")["env_file"]
    )
    reported = envfile.read(env_file).record["speedup"]["estimate"]
    gains = [
        throughput([*TUNE, "run", env_file, "--"], start_up) / throughput([], min(start_up, 6)) for _ in range(PAIRS)
    ]
deployed = statistics.geometric_mean(gains)
print(
    f"reported {reported:.2f}x, deployed {deployed:.2f}x "
    f"({deployed / reported - 1:+.1%}); pairs: {[round(gain, 2) for gain in gains]}"
)
