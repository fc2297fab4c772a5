"""One contender of `footprint`: it calls a real model whenever it is its turn, and tells its memory."""

import re
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.turns import take_turns

# Each model's class, and the size of its pictures if it takes any.
MODELS = {
    "microsoft/resnet-50": ("AutoModelForImageClassification", (8, 3, 224, 224)),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("AutoModelForSequenceClassification", None),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", (2, 3, 224, 224)),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", None),
    "facebook/detr-resnet-50": ("AutoModelForObjectDetection", (1, 3, 480, 480)),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", None),
}


class Pooled(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        states, weights = self.encoder(input_ids, attention_mask)[0], attention_mask[..., None]
        return ((states * weights).sum(1) / weights.sum(1),)


def texts(lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(1000, 20000, mask.shape) * mask, "attention_mask": mask}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def main(name):
    kind, pictures = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
    weights = sum(each.nbytes for each in model.parameters()) >> 20
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    call, inputs = model, {"pixel_values": torch.randn(pictures)} if pictures else texts([128, 100, 90, 128] * 2)
    if kind == "AutoModel":
        call, inputs = Pooled(model).eval(), texts(torch.randint(8, 128, (32,)).tolist())
    elif kind == "AutoModelForCausalLM":
        call, inputs = model.generate, texts([12]) | {"min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": 0}

    def work():
        answer = call(**inputs)[0].flatten()[-64:].tolist()
        return {"answer": answer, "weights": weights, "memory": megabytes("VmRSS"), "peak": megabytes("VmHWM")}

    take_turns(work)


if __name__ == "__main__":
    main(sys.argv[1])
