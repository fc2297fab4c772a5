"""Fifty trials of ResNet-50, beside those of an earlier release, and beside a trial of IPEX's hypertune.

Each study starts in an empty folder with empty caches. A program of a few lines then runs with both exports, in turns.
EARLIER is a checkout of that release. FOLDER keeps each study and its time, so a run can be resumed.

python -m benchmarks.main_job EARLIER FOLDER
"""

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import intel_extension_for_pytorch.cpu.hypertune as hypertune

from benchmarks.tables import this_machine
from tests.helpers import REPOSITORY, environment
from tuner._storage.database import Database
from tuner._storage.store import Store

TRIALS, ROUNDS, HYPERTUNE_TRIALS = 50, 3, 3
PROGRAM = """
import sys, time, torch, torchvision, tuner

trains = sys.argv[1] == "train"
model, images = torchvision.models.resnet50().train(trains), torch.randn(4, 3, 224, 224)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)
tuner.apply(model, images, optimizer=optimizer if trains else None)
torch.set_grad_enabled(trains)

def rate(seconds):
    began, count = time.monotonic(), 0
    while time.monotonic() < began + seconds:
        outputs, count = model(images), count + len(images)
        if trains:
            torch.nn.functional.cross_entropy(outputs, torch.arange(4)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return count / (time.monotonic() - began)

rate(0.1), rate(1)
print("rate", rate(4))
rate(0.5)
"""
SEARCH = """
tuning: {strategy: grid, max_trials: %d}
hyperparams: {launcher: {hp: [malloc], malloc: [pt, tc, je]}}
"""


def tune(checkout, folder, *arguments):
    env = environment() | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": str(folder / "cache")}
    command = [sys.executable, "-m", "tuner", *arguments]
    return subprocess.run(command, cwd=folder, env=env, check=True, text=True, capture_output=True).stdout


def study_seconds(checkout, folder, target):
    if not (noted := folder / "seconds").exists():
        folder.mkdir(parents=True)
        began = time.monotonic()
        (folder / "log").write_text(tune(checkout, folder, "--target", target, "--trials", str(TRIALS)))
        noted.write_text(str(time.monotonic() - began))
    return float(noted.read_text())


def deployed_rate(checkout, folder, target):
    """Of all its instances."""
    env_file = f"studies/resnet50-{target}/best.env"
    printed = tune(checkout, folder, "run", env_file, "--", sys.executable, "-c", PROGRAM, target)
    return sum(map(float, re.findall(r"rate ([\d.]+)", printed)))


def hypertune_seconds(folder):
    """Of one trial of its own example, which is ResNet-50 inference."""
    (folder / "search.yaml").write_text(SEARCH % HYPERTUNE_TRIALS)
    example = Path(hypertune.__file__).with_name("example") / "resnet50.py"
    command = [sys.executable, "-u", "-m", hypertune.__name__, "--conf_file", "search.yaml", example]
    env = environment() | {"PATH": f"{Path(sys.executable).parent}:{environment()['PATH']}"}
    with subprocess.Popen(command, cwd=folder, env=env, text=True, stdout=subprocess.PIPE) as process:
        ends = [time.monotonic() for line in process.stdout if "Current configuration is" in line]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def row(earlier, root, target):
    sides = [(earlier, root / f"earlier-{target}", target), (REPOSITORY, root / f"now-{target}", target)]
    before, now = (study_seconds(*side) for side in sides)
    rates = [[deployed_rate(*side) for side in sides] for _ in range(ROUNDS)]
    export = statistics.median(ours / theirs for theirs, ours in rates)
    database = Database(f"sqlite:///{sides[1][1]}/studies/tune.db", create=False)
    parts = Store.existing(database, None).finished_result().seconds
    split = [f"{parts[name]:.0f} s" for name in ("screening", "search", "finals")]
    return [f"`--target {target}`", f"{before:.0f} s", f"{now:.0f} s", *split, f"{export:.2f}x"]


if __name__ == "__main__":
    earlier, root = (Path(each).resolve() for each in sys.argv[1:])
    rows = [row(earlier, root, target) for target in ("train", "infer")]
    header = ["Study", "Earlier release", "Now", "Screening", "50 trials", "Finals", "Export, beside the earlier one"]
    where = f"{this_machine('torch')} One trial of hypertune took {hypertune_seconds(root):.1f} s."
    print(*(" | ".join(line) for line in (header, *rows)), where, sep="\n")
