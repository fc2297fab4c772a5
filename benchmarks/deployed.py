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

PAIRS, STRETCHES, STRETCH = 3, 8, 2.0
ALLOCATING = """import sys, time, torch
from torch import nn
model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.Sigmoid()).eval()
images = torch.randn(8, 3, 224, 224)  # Activations of 51 MB.
"""
RESNET50 = """import sys, time, torch, torchvision, tuner
images = torch.randn(4, 3, 224, 224)
model = tuner.apply(torchvision.models.resnet50().eval(), images)
"""
# The script works during the stretches of the clock that its caller names, and prints its rate in each.
TIMING = """seconds, *starts = map(float, sys.argv[1:])
with torch.no_grad():
    for _ in range(5):
        model(images)
    rates = []
    for start in starts:
        time.sleep(start - time.time() if start else 0)  # Raises if start-up took too long.
        began, samples = time.time(), 0
        while time.time() < began + seconds:
            model(images)
            samples += len(images)
        rates.append(samples / (time.time() - began))
sys.stdout.write(f"{sum(rates) / len(rates)}\\n")
"""


def gain_of_one_pair(env_file, start_up):
    """Both stay alive and work in alternate stretches, since the machine drifts between whole runs."""
    first = time.time() + start_up
    scripts = []
    for side, launcher in enumerate(([*TUNE, "run", env_file, "--"], [])):
        starts = [str(first + (2 * stretch + side) * STRETCH) for stretch in range(STRETCHES)]
        command = [*launcher, sys.executable, "script.py", str(STRETCH / 2), *starts]
        scripts.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
    deployed, plain = (sum(map(float, script.communicate()[0].split())) for script in scripts)
    assert not any(script.returncode for script in scripts), "the script failed, or was late for a stretch"
    return deployed / plain


env_file = Path(sys.argv[1]).absolute() if sys.argv[1:] else None
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    write("script.py", (RESNET50 if env_file else ALLOCATING) + TIMING)
    start_up = 28 if env_file else 10
    env_file = env_file or Path(
        tune_json("--steps", "--trials", 6, "--", sys.executable, "script.py", "1e12", "0")["env_file"]
    )
    reported = envfile.read(env_file).record["speedup"]["estimate"]
    gains = [gain_of_one_pair(env_file, start_up) for _ in range(PAIRS)]
deployed = statistics.geometric_mean(gains)
print(
    f"reported {reported:.2f}x, deployed {deployed:.2f}x "
    f"({deployed / reported - 1:+.1%}); pairs: {[round(gain, 2) for gain in gains]}"
)
