"""Nine ordinary programs and a server, with their inputs and what an expert would do for each by hand."""

import json
import random
import re
import struct
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly
from sklearn.datasets import load_digits, load_sample_images

LINES = [line.strip() for text in topics.values() for line in text.splitlines() if len(line.split()) > 3]


def texts(count, draw):
    """Of 2 to 300 words, most of them short."""
    words = " ".join(LINES).split()
    words = [word for word in words if re.fullmatch(r"[A-Za-z',.]+", word)]
    for _ in range(count):
        length = int(np.clip(draw.lognormvariate(2.7, 1.1), 2, 300))
        first = draw.randrange(len(words) - length)
        yield " ".join(words[first : first + length])


def write_texts(folder, count, draw):
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts(count, draw)))


def write_digits(folder, count, draw):
    """As MNIST is stored, with its share of digits to test on."""
    folder = folder.parent / "data/MNIST/raw"
    folder.mkdir(parents=True)
    digits = load_digits()
    images = np.array([Image.fromarray((image * 15).astype(np.uint8)).resize((28, 28)) for image in digits.images])
    parts = {"train": draw.choices(range(1500), k=count), "t10k": draw.choices(range(1500, 1797), k=count // 6)}
    for name, rows in parts.items():
        header = struct.pack(">4i", 2051, len(rows), 28, 28)
        (folder / f"{name}-images-idx3-ubyte").write_bytes(header + images[rows].tobytes())
        labels = digits.target[rows].astype(np.uint8).tobytes()
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, len(rows)) + labels)


def write_photos(folder, count, draw):
    (folder / "photos/all").mkdir(parents=True)
    photos = load_sample_images().images
    for index in range(count):
        top, left = draw.randrange(100), draw.randrange(200)
        Image.fromarray(draw.choice(photos)[top : top + 320, left : left + 430]).save(
            folder / f"photos/all/{index}.jpg"
        )


def write_speech(folder, count, draw):
    (folder / "speech").mkdir()
    sentences = [line for line in LINES if re.fullmatch(r"[A-Za-z ,.]{55,}", line)]
    for index, line in enumerate(draw.sample(sentences, count)):
        file = folder / f"speech/{index:03}.wav"
        subprocess.run(["espeak-ng", "-s", "140", "-w", file, line], check=True)
        rate, sound = wavfile.read(file)
        wavfile.write(file, 16000, resample_poly(0.9 * sound, 16000, rate).astype(np.int16))


def write_nothing(folder, count, draw):
    """The count is the program's argument."""


@dataclass(frozen=True)
class Program:
    title: str
    # A path within SOURCES.
    source: str
    arguments: str
    write: Callable
    # The size of the sample, which takes about 30 s on two Zen 5 cores.
    count: int
    # A script in `by_hand`, or variables that keep the program's answers. ALLOCATOR stands for tcmalloc's path.
    by_hand: str

    def write_inputs(self, folder, count, seed):
        folder.mkdir(parents=True)
        self.write(folder, count, random.Random(seed))


TCMALLOC = "LD_PRELOAD=ALLOCATOR"
# It aborts beside another allocator.
OPENVINO = "TUNE_BACKEND=openvino GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"
UNPADDED = f"{OPENVINO} TUNE_SKIP_PADDING=true"
PROGRAMS = {
    "classify": Program("DistilBERT SST-2", "own/classify.py", "texts.jsonl scores.pt", write_texts, 320, UNPADDED),
    "embed": Program(
        "MiniLM `encode`", "own/embed_chunks.py", "texts.jsonl vectors.npy", write_texts, 1792, "embed.py"
    ),
    "chat": Program("SmolLM2 `generate`", "own/chat.py", "texts.jsonl replies.json", write_texts, 32, TCMALLOC),
    "detect": Program(
        "YOLO11 `predict`",
        "own/detect.py",
        "photos/all boxes.jsonl",
        write_photos,
        500,
        "detect.py",
    ),
    "transcribe": Program(
        "Whisper-tiny in a pipeline", "own/transcribe.py", "speech texts.jsonl", write_speech, 40, OPENVINO
    ),
    "finetune": Program(
        "DistilBERT with LoRA under `Trainer`", "own/finetune.py", "texts.jsonl out", write_texts, 260, "finetune.py"
    ),
    "ppo": Program(
        "stable-baselines3 PPO",
        "own/ppo.py",
        "{count}",
        write_nothing,
        50_000,
        f"OMP_NUM_THREADS=1 TUNE_FUSED_OPTIMIZER=true {TCMALLOC}",
    ),
    "timm": Program(
        "timm's `inference.py`",
        "timm/inference.py",
        "--data-dir photos --model resnet18.a1_in1k --device cpu -b 32 -j 1",
        write_photos,
        1000,
        OPENVINO,
    ),
    "mnist": Program(
        "pytorch/examples `mnist`",
        "examples/mnist/main.py",
        "--epochs 1 --log-interval 200 --save-model",
        write_digits,
        40_000,
        f"{TCMALLOC} TUNE_CHANNELS_LAST=true",
    ),
}
SERVER = Program("MiniLM behind FastAPI, p99 of 250 ms", "own/server.py", "", write_texts, 300, OPENVINO)
