"""The most tokens a second that memory bandwidth allows one sequence: each token reads every decoder weight once.

python -m benchmarks.bandwidth NAME...
"""

import sys
import timeit

import torch

from tuner._worker.protocol import GenerationSpec
from tuner._worker.workloads.generation import build

large = torch.ones(1 << 28)
bandwidth = large.nbytes / min(timeit.repeat(large.sum, number=1, repeat=10))
print(f"{bandwidth / 1e9:.1f} GB/s")
for name in sys.argv[1:]:
    model = build(name, 1, GenerationSpec([], 8, 8)).model
    skipped = [*model.get_encoder().parameters()] if model.config.is_encoder_decoder else []
    weights = {*model.parameters()} - {*skipped} | {model.get_output_embeddings().weight}
    read = sum(weight.nbytes for weight in weights)
    print(f"{name}: {read / 1e6:.0f} MB in fp32, so {bandwidth / read:.0f} tokens/s, and twice that in bf16")
