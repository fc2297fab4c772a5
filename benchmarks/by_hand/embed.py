"""Embeds texts as an expert would: no torch, batches without any padding, and a request for each core.

embed.py TEXTS OUT.npy. Its first run only converts the model.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

# OpenVINO reports to its makers unless this is missing.
sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402

NAME = "sentence-transformers/all-MiniLM-L6-v2"
MODEL, TOKENIZER = Path("by-hand.xml"), Path("by-hand/tokenizer.json")
TOKENS_A_BATCH = 512


def convert():
    import torch
    import transformers

    class Embedder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = transformers.AutoModel.from_pretrained(NAME)

        def forward(self, tokens):
            return torch.nn.functional.normalize(self.encoder(tokens).last_hidden_state.mean(1))

    converted = openvino.convert_model(Embedder().eval(), example_input=torch.ones(2, 7, dtype=torch.int64))
    openvino.save_model(converted, MODEL, compress_to_fp16=False)
    transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(TOKENIZER.parent)


def embed(texts):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(TOKENIZER))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    encoded, rows_of_length = [each.ids for each in tokenizer.encode_batch(texts)], defaultdict(list)
    for row, tokens in enumerate(encoded):
        rows_of_length[len(tokens)].append(row)
    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
    requests = openvino.AsyncInferQueue(openvino.Core().compile_model(MODEL, "CPU", settings))
    vectors = np.empty((len(texts), 384), np.float32)

    def keep(request, rows):
        vectors[rows] = request.get_output_tensor().data

    requests.set_callback(keep)
    for length, rows in rows_of_length.items():
        size = TOKENS_A_BATCH // length
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            requests.start_async([np.array([encoded[row] for row in batch])], batch)
    requests.wait_all()
    return vectors


if MODEL.exists():
    np.save(sys.argv[2], embed([json.loads(line)["text"] for line in Path(sys.argv[1]).read_text().splitlines()]))
else:
    convert()
