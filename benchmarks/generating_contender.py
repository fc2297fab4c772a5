"""One way to generate text, for `benchmarks.backends`. It notes when each token is done, for ever.

The way `tune` is the stock program, which `tune run` changes from outside.
"""

import itertools
import os
import sys
import time

import torch
import transformers

from tuner._core.messages import decode
from tuner._worker.protocol import GenerationSpec
from tuner._worker.workloads.generation import build

TOKENS = 32
way, folder, spec = sys.argv[1], sys.argv[2], decode(os.environ["WORKLOAD"])
workload = build(spec.name, 1, GenerationSpec([], TOKENS, TOKENS))
model, options = workload.model, {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
if "bf16" in way:
    model.to(torch.bfloat16)
if "compiled" in way:
    torch._inductor.config.freezing = True
    compiling = transformers.CompileConfig(mode="default")
    compiling._compile_all_devices = True
    # One cache serves all prompts, since every new one would be compiled for again.
    config = model.config.get_text_config(decoder=True)
    cache = transformers.StaticCache(config=config, max_cache_len=2 * TOKENS)
    if model.config.is_encoder_decoder:
        cache = transformers.EncoderDecoderCache(cache, transformers.StaticCache(config=config, max_cache_len=TOKENS))
    options |= {"cache": cache, "compile_config": compiling}
log = os.open(f"{folder}/{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def done(tokens, scores):
    os.write(log, f"{time.monotonic()}\n".encode())
    return scores


for count, (inputs, _) in enumerate(itertools.cycle(workload.batches)):
    if "cache" in options:
        options["cache"].reset()
    model.generate(**inputs, **options, logits_processor=[done] * (count >= len(workload.batches)))
