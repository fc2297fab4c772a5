"""Libraries that are not backends, each driven by hand, beside the backends that they would have to beat.

All run in one process, in shuffled rounds. It needs transformers, OpenVINO, NNCF, torchao, and zentorch for this torch.

python -m benchmarks.candidates [distilbert|resnet50]
"""

import copy
import random
import statistics
import sys
import time

import torch
import transformers
from torch._inductor import aoti_compile_and_package, aoti_load_package, config

from tuner._core.tolerance import Tolerance
from tuner._host.detect import detect
from tuner._worker.fast_path.install import install
from tuner._worker.options import ModelOptions

ROUNDS, CALIBRATION_BATCHES = 20, 4
# OpenMP's and OpenVINO's threads spin for a while after a call, and would slow the other's next one.
PAUSE_SECONDS = 0.05
MODELS = {
    "distilbert": ("distilbert/distilbert-base-uncased", lambda: torch.randint(1000, 20000, (8, 128))),
    "resnet50": ("microsoft/resnet-50", lambda: torch.randn(4, 3, 224, 224).to(memory_format=torch.channels_last)),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name).to(memory_format=torch.channels_last)

    def forward(self, inputs):
        return self.model(inputs)[0]


def backend(name, dtype="fp32"):
    def prepare(model):
        allowed = Tolerance(1.0, is_lossy=dtype != "fp32")
        context = install(model, example, ModelOptions(backend=name, dtype=dtype), None, calibration, allowed)
        model(example)
        return model if context.fast_seconds else None

    return prepare


def aotinductor(model):
    exported = torch.export.export(model, (example,))
    return aoti_load_package(aoti_compile_and_package(exported, inductor_configs={"freezing": True}))


def zentorch(model):
    import zentorch  # noqa: F401

    # Without AVX-512 it leaves the graph as it is.
    return torch.compile(model, backend="zentorch") if torch.backends.cpu.get_cpu_capability() == "AVX512" else None


def torchao(model):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(torch.export.export(model, (example,)).module(), quantizer)
    for batch in calibration:
        observed(batch)
    return torch.compile(convert_pt2e(observed))


# Importing torchao or zentorch changes Inductor, so they come last.
WAYS = {
    "stock": lambda model: model,
    "packed": backend("packed"),
    "openvino": backend("openvino"),
    "openvino, int8": backend("openvino", "int8"),
    "AOTInductor": aotinductor,
    "torchao, int8": torchao,
    "zentorch": zentorch,
}

torch.set_grad_enabled(False)
config.freezing = True
hub_name, new_batch = MODELS[sys.argv[1] if sys.argv[1:] else "distilbert"]
original = FirstOutput(hub_name).eval()
example, unseen, *calibration = (new_batch() for _ in range(2 + CALIBRATION_BATCHES))
expected = original(unseen)
runners, notes = {}, {}
for way, prepare in WAYS.items():
    began = time.monotonic()
    if (runner := prepare(copy.deepcopy(original))) is None:
        print(f"{way}: refused, or it cannot run here")
        continue
    runners[way] = runner
    error = (runners[way](unseen) - expected).norm() / expected.norm()
    notes[way] = f"error {error:.1e}, {time.monotonic() - began:.0f} s to prepare"

seconds = {way: [] for way in runners}
for _ in range(ROUNDS):
    for way in random.sample(list(runners), len(runners)):
        time.sleep(PAUSE_SECONDS)
        began = time.perf_counter()
        runners[way](unseen)
        seconds[way].append(time.perf_counter() - began)
print(f"{hub_name} on {detect().describe()}, torch {torch.__version__}")
for way, times in seconds.items():
    gain = statistics.median(stock / own for stock, own in zip(seconds["stock"], times, strict=True))
    print(f"{way}: {gain:.2f}x stock, {notes[way]}")
