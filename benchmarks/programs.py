"""Unedited programs: tunes each, then times it from outside as it is, as deployed, and as edited by hand.

EXAMPLES holds four of PyTorch's example programs. It needs espeak-ng, tcmalloc and the [bench] extra.

python -m benchmarks.programs EXAMPLES FOLDER [NAME...]
"""

import hashlib
import json
import math
import os
import re
import shutil
import statistics
import struct
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from tests.helpers import REPOSITORY, TUNE, environment
from tuner._host.detect import detect
from tuner._host.libraries import find_libraries

ROUNDS = 2
# A program that never ends is timed between these two of its printed figures.
STRETCH = 3, 11
BF16 = 'torch.autocast("cpu", cache_enabled=False).__enter__()'
NHWC = "to(memory_format=torch.channels_last)"


@dataclass(frozen=True)
class Program:
    source: str
    arguments: str
    # Finds the figures, or the texts, that it prints.
    answers: str
    # The edits of each copy that is tuned by hand.
    by_hand: tuple[dict[str, str], ...]
    ends: bool = True


IMAGENET = {
    r"(    criterion = )": rf"    {BF16}; model.{NHWC}\n\1",
    r"(weight_decay=args.weight_decay)": r"\1, fused=True",
}
WITH_COMPILE = {r"(    scheduler = )": r"    model.compile()\n\1"}
PROGRAMS = {
    "imagenet": Program(
        "imagenet/main.py",
        "--dummy -b 16 -j 1 -p 2 --lr 0.01 --seed 0",
        r"Loss (\S+)",
        (IMAGENET | WITH_COMPILE,),
        ends=False,
    ),
    "dcgan": Program(
        "dcgan/main.py",
        "--dataset fake --niter 1 --batchSize 32 --manualSeed 0",
        r"\[\d/\d\]\[[0-3]/.*Loss_D: (\S+)",
        (
            {
                r"(criterion = )(nn.BCELoss\(\))": rf"{BF16}; netD.{NHWC}; netG.{NHWC}\n\1\2",
                r"(betas=\(opt.beta1, 0.999\))": r"\1, fused=True",
            },
        ),
    ),
    "mnist": Program(
        "mnist/main.py",
        "--epochs 1 --log-interval 50 --save-model",
        r"Loss: (\S+)",
        ({r"(    optimizer = )": rf"    {BF16}; model.{NHWC}\n\1"},),
    ),
    "word_language_model": Program(
        "word_language_model/main.py",
        "--data . --epochs 2 --log-interval 40",
        r"loss +(\S+)",
        ({r"(\nlr = args.lr)": rf"\n{BF16}\1"},),
    ),
    "trainer": Program("trainer.py", "", r"'loss': '?([\d.]+)", ({"use_cpu=True": "use_cpu=True, bf16=True"},)),
    "lightning": Program(
        "fit.py",
        "",
        r"loss (\S+)",
        (
            {
                r"(num_classes=10\))": rf"\1.{NHWC}",
                "lr=1e-4": "lr=1e-4, fused=True",
                "max_steps=64": 'max_steps=64, precision="bf16-mixed"',
            },
        ),
    ),
    "sentence-transformers": Program("embed.py", "", r"value (\S+)", ({r'(device="cpu"\))': r"\1.bfloat16()"},)),
    "whisper": Program("transcribe.py", "", r"text (.*)", ({'device="cpu"': 'device="cpu", dtype="bfloat16"'},)),
}


def prepare(program, examples, folder):
    """Real text, real handwriting and synthesised speech, in the layouts that the programs expect."""
    own = REPOSITORY / "benchmarks/scripts" / program.source
    folder.mkdir(parents=True)
    for file in [own] if own.exists() else (examples / program.source).parent.glob("*.py"):
        shutil.copy(file, folder)
    lines = [line.strip() for text in topics.values() for line in text.splitlines() if len(line.split()) > 3]
    for name, part in (("train", lines[:5000]), ("valid", lines[5000:5400]), ("test", lines[5400:5800])):
        (folder / f"{name}.txt").write_text("\n".join(part))
    raw, digits = folder.parent / "data/MNIST/raw", load_digits()
    raw.mkdir(parents=True)
    images = np.array([Image.fromarray((image * 15).astype(np.uint8)).resize((28, 28)) for image in digits.images])
    for name, rows in (("train", np.tile(np.arange(1500), 10)), ("t10k", np.arange(1500, 1797))):
        header = struct.pack(">4i", 2051, len(rows), 28, 28)
        (raw / f"{name}-images-idx3-ubyte").write_bytes(header + images[rows].tobytes())
        labels = digits.target[rows].astype(np.uint8).tobytes()
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, len(rows)) + labels)
    (folder / "speech").mkdir()
    for index, line in enumerate([line for line in lines if re.fullmatch(r"[A-Z][a-z ,]{55,}", line)][:16]):
        subprocess.run(["espeak-ng", "-s", "140", "-w", folder / f"speech/{index:02}.wav", line], check=True)


def digests(folder):
    files = [path for path in folder.rglob("*") if "studies" not in path.parts]
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in files}


def timed(program, command, folder, variables):
    """Its seconds and its answers."""
    began, moments, answers = time.monotonic(), [], []
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=folder, env=environment(variables), **options) as process:
        for line in process.stdout:
            if found := re.search(program.answers, line):
                moments.append(time.monotonic())
                answers.append(found[1])
            if not program.ends and len(answers) > STRETCH[1]:
                os.killpg(process.pid, 9)
                return moments[STRETCH[1]] - moments[STRETCH[0]], answers
    assert process.returncode == 0 and answers, command
    return time.monotonic() - began, answers


def agreement(got, want):
    try:
        return f"{math.dist(list(map(float, got)), list(map(float, want))) / math.hypot(*map(float, want)):.2%} apart"
    except ValueError:
        return f"{sum(map(str.__eq__, got, want))} of {len(want)} texts equal"


def by_hand(program, folder, index):
    text = (folder / Path(program.source).name).read_text()
    for pattern, replacement in program.by_hand[index].items():
        text, count = re.subn(pattern, replacement, text)
        assert count, pattern
    (folder / f"by_hand_{index}.py").write_text(text)
    return f"by_hand_{index}.py"


def benchmark(name, examples, root):
    program, folder = PROGRAMS[name], root / name / "work"
    prepare(program, examples, folder)
    python, arguments = [sys.executable, "-u"], program.arguments.split()
    command = [*python, Path(program.source).name, *arguments]
    # This fills the download caches, and leaves checkpoints for the trials to harm.
    timed(program, command, folder, {})
    before, began = digests(folder.parent), time.monotonic()
    with (root / f"{name}.log").open("w") as log:
        study = [*TUNE, "--steps", "--json", "--", *command]
        result = json.loads(subprocess.check_output(study, cwd=folder, env=environment(), stderr=log))
        json.dump(result, log, indent=1)
    study_seconds = time.monotonic() - began
    is_untouched = digests(folder.parent) == before
    expert = {"LD_PRELOAD": find_libraries(Path(sys.prefix))["tcmalloc"]}
    ways = {"untuned": (command, {}), "deployed": ([*TUNE, "run", result["env_file"], "--", *command], {})}
    ways |= {
        index: ([*python, by_hand(program, folder, index), *arguments], expert) for index in range(len(program.by_hand))
    }
    runs = {way: [] for way in ways}
    for turn in range(ROUNDS):
        for way in list(ways)[:: -1 if turn % 2 else 1]:
            runs[way].append(timed(program, ways[way][0], folder, ways[way][1]))
    seconds = {way: statistics.geometric_mean(run[0] for run in own) for way, own in runs.items()}
    plain, deployed = seconds.pop("untuned"), seconds.pop("deployed")
    claim, changes = result["speedup"]["estimate"], {name: result["settings"].get(name) for name in result["effects"]}
    print(
        f"{name}: study {study_seconds:.0f} s; untuned {plain:.1f} s; "
        f"claimed {claim:.2f}x, deployed {plain / deployed:.2f}x "
        f"({plain / deployed / claim - 1:+.0%}); {min(seconds.values()) / deployed:.2f}x of by hand; "
        f"{agreement(runs['deployed'][0][1], runs['untuned'][0][1])}; "
        f"files {'untouched' if is_untouched else 'CHANGED'}; {changes}",
        flush=True,
    )


if __name__ == "__main__":
    print(detect().describe())
    for name in sys.argv[3:] or PROGRAMS:
        benchmark(name, Path(sys.argv[1]), Path(sys.argv[2]).absolute())
