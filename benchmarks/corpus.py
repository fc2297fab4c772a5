"""Thirteen ordinary programs, and two sets of inputs for them: one to tune on, and one to deploy on."""

import json
import random
import re
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

SCRIPTS = Path(__file__).with_name("scripts")
LINES = [line.strip() for text in topics.values() for line in text.splitlines() if len(line.split()) > 3]


@dataclass(frozen=True)
class Program:
    title: str
    # A path within SOURCES, or the name of a file in benchmarks/scripts.
    source: str
    arguments: str = ""
    # For a program that never ends: the line that it prints at regular steps.
    progress: str | None = None


PROGRAMS = {
    "classify": Program("DistilBERT SST-2, 500 texts", "own/classify.py", "500.jsonl scores.pt"),
    "embed": Program("MiniLM `encode`, 2,000 texts", "own/embed.py", "2000.jsonl vectors.npy"),
    "chat": Program("SmolLM2 `generate`, 24 prompts", "own/chat.py", "24.jsonl replies.json"),
    "ppo": Program("stable-baselines3 PPO, 200,000 steps", "own/ppo.py", "200000"),
    "timm": Program(
        "timm's `inference.py`, 800 JPEGs",
        "timm/inference.py",
        "--data-dir photos --model resnet18.a1_in1k --device cpu -b 32 -j 1",
    ),
    "imagenet": Program(
        "pytorch/examples `imagenet`", "examples/imagenet/main.py", "--dummy -b 16 -j 1 -p 2 --lr 0.01", r"Loss \S+"
    ),
    "dcgan": Program("pytorch/examples `dcgan`", "examples/dcgan/main.py", "--dataset fake --niter 1 --batchSize 32"),
    "mnist": Program("pytorch/examples `mnist`", "examples/mnist/main.py", "--epochs 1 --log-interval 50 --save-model"),
    "words": Program(
        "pytorch/examples `word_language_model`",
        "examples/word_language_model/main.py",
        "--data . --epochs 2 --log-interval 40",
    ),
    "trainer": Program("DistilBERT under `Trainer`", "trainer.py"),
    "lightning": Program("ResNet-18 under Lightning", "fit.py"),
    "chunks": Program("MiniLM `encode`, 128 lines a call", "embed.py"),
    "whisper": Program("Whisper-tiny in a pipeline, 16 recordings", "transcribe.py"),
}


def write_inputs(folder, seed):
    """Real text, handwriting and photographs, and synthesised speech, laid out as the programs expect."""
    draw = random.Random(seed)
    folder.mkdir(parents=True)
    lines = draw.sample(LINES, len(LINES))
    for name, part in (("train", lines[:5000]), ("valid", lines[5000:5400]), ("test", lines[5400:5800])):
        (folder / f"{name}.txt").write_text("\n".join(part))
    for count in (24, 500, 2000):
        (folder / f"{count}.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in texts(count, draw))
        )
    write_digits(folder.parent / "data/MNIST/raw", draw)
    write_photos(folder / "photos/all", draw)
    (folder / "speech").mkdir()
    for index, line in enumerate([line for line in lines if re.fullmatch(r"[A-Z][a-z ,]{55,}", line)][:16]):
        subprocess.run(["espeak-ng", "-s", "140", "-w", folder / f"speech/{index:02}.wav", line], check=True)


def texts(count, draw):
    """Of 2 to 300 words, most of them short."""
    words = " ".join(LINES).split()
    words = [word for word in words if re.fullmatch(r"[A-Za-z',.]+", word)]
    for _ in range(count):
        length = int(np.clip(draw.lognormvariate(2.7, 1.1), 2, 300))
        first = draw.randrange(len(words) - length)
        yield " ".join(words[first : first + length])


def write_digits(folder, draw):
    folder.mkdir(parents=True)
    digits = load_digits()
    images = np.array([Image.fromarray((image * 15).astype(np.uint8)).resize((28, 28)) for image in digits.images])
    for name, rows in (("train", draw.choices(range(1500), k=15000)), ("t10k", range(1500, 1797))):
        header = struct.pack(">4i", 2051, len(rows), 28, 28)
        (folder / f"{name}-images-idx3-ubyte").write_bytes(header + images[rows].tobytes())
        labels = digits.target[rows].astype(np.uint8).tobytes()
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, len(rows)) + labels)


def write_photos(folder, draw):
    folder.mkdir(parents=True)
    photos = load_sample_images().images
    for index in range(800):
        top, left = draw.randrange(100), draw.randrange(200)
        Image.fromarray(draw.choice(photos)[top : top + 320, left : left + 430]).save(folder / f"{index}.jpg")
