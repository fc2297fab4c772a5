"""Greedy generation as deployed, beside stock PyTorch in fp32 and beside OpenVINO and CTranslate2 driven by hand.

It needs espeak-ng. PEERS is a Python with the [bench-peers] extra, which holds transformers back.

python -m benchmarks.generation PEERS
"""

import sys
import timeit

import torch

from benchmarks.tables import store, this_machine
from benchmarks.turns import deployed, in_turns

ROUNDS = 4
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM",
    "distilbert/distilgpt2": "CausalLM",
    "google/flan-t5-small": "Seq2SeqLM",
    "openai/whisper-tiny": "SpeechSeq2Seq",
}


def bandwidth():
    large = torch.ones(1 << 28)
    return large.nbytes / min(timeit.repeat(large.sum, number=1, repeat=5))


if __name__ == "__main__":
    peers, rows = sys.argv[1], []
    ways = {
        "stock": (sys.executable, {}),
        "tune": (sys.executable, deployed(backend="openvino", dtype="fp32")),
        "openvino": (peers, {}),
        "ctranslate2": (peers, {}),
    }
    for name, kind in MODELS.items():
        contenders = {
            way: (python, ["benchmarks.generating", way, name, kind], own) for way, (python, own) in ways.items()
        }
        seconds, texts = in_turns(contenders, ROUNDS)
        row = [name.rpartition("/")[2], f"{seconds['stock'] / len(texts['stock']):.2f} s"]
        for way in list(ways)[1:]:
            same = sum(ours == theirs for ours, theirs in zip(texts[way], texts["stock"], strict=True))
            row.append(f"{seconds['stock'] / seconds[way]:.2f}x ({same})")
        rows.append([*row, f"{bandwidth() / 1e9:.0f} GB/s"])
        print(rows[-1], flush=True)
    header = ["Model", "Stock, a text", "tune", "OpenVINO by hand", "CTranslate2 by hand", "Memory bandwidth"]
    store("generation", this_machine("torch", "transformers", "openvino"), header, rows)
