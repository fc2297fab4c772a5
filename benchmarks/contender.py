"""One way to run a built-in workload, for `benchmarks.backends`. It notes when each batch is done, for ever.

Apart from `tune`, each is written as its own documentation advises, with none of tune's fast path.
"""

import itertools
import os
import sys
import tempfile
import time

import torch

import tuner
from tuner._backends.support.calls import Call
from tuner._core.imports import hidden
from tuner._core.messages import decode
from tuner._worker import workloads

# ipexrun hands its arguments to a shell, unquoted.
way, folder, spec = sys.argv[1], sys.argv[2], decode(os.environ["WORKLOAD"])
os.environ.setdefault("TUNE_BATCH_SIZE", "4")
workload = workloads.load(spec)()
model, calls = workload.model, [Call.of(inputs) for inputs, _ in workload.batches]
names = list(calls[0].kwargs)
batches = [(*call.args, *call.kwargs.values()) for call in calls]
shapes_vary = len({batch[0].shape for batch in batches}) > 1
log = os.open(f"{folder}/{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def done(*_):
    os.write(log, f"{time.monotonic()}\n".encode())


class Positional(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model

    def forward(self, *tensors):
        return self.model(**dict(zip(names, tensors, strict=True))) if names else self.model(*tensors)


def openvino(hint):
    with hidden("openvino_telemetry"):
        import openvino as ov
    shapes = [[-1, -1] if shapes_vary else list(tensor.shape) for tensor in batches[0]]
    converted = ov.convert_model(Positional().eval(), example_input=batches[0], input=shapes)
    compiled = ov.compile_model(converted, "CPU", {"PERFORMANCE_HINT": hint, "INFERENCE_PRECISION_HINT": "f32"})
    if hint == "LATENCY":
        return lambda *tensors: done(compiled([tensor.numpy() for tensor in tensors]))
    queue = ov.AsyncInferQueue(compiled)
    queue.set_callback(done)
    return lambda *tensors: queue.start_async([tensor.numpy() for tensor in tensors], share_inputs=True)


def onnxruntime():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    free = (tuple({1: torch.export.Dim.AUTO} for _ in batches[0]),) if shapes_vary else None
    with tempfile.TemporaryDirectory() as scratch:
        torch.onnx.export(Positional().eval(), batches[0], f"{scratch}/m.onnx", dynamo=True, dynamic_shapes=free)
        session = ort.InferenceSession(f"{scratch}/m.onnx")
    inputs = [each.name for each in session.get_inputs()]
    return lambda *tensors: done(session.run(None, {n: t.numpy() for n, t in zip(inputs, tensors, strict=True)}))


def in_channels_last():
    model.to(memory_format=torch.channels_last)
    batches[:] = [tuple(t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in b) for b in batches]


def inductor():
    torch._inductor.config.freezing = True
    in_channels_last()
    compiled = torch.compile(Positional().eval())
    return lambda *tensors: done(compiled(*tensors))


def ipex():
    import intel_extension_for_pytorch

    in_channels_last()
    optimized = intel_extension_for_pytorch.optimize(Positional().eval())
    frozen = torch.jit.freeze(torch.jit.trace(optimized, batches[0], check_trace=False, strict=False))
    return lambda *tensors: done(frozen(*tensors))


def stock(apply=lambda *_: None):
    apply(model, workload.batches[0][0])
    positional = Positional()
    return lambda *tensors: done(positional(*tensors))


def training(*, by_hand=False, compiles=False):
    optimizer, targets = workload.optimizer, workload.batches[0][1]
    forward = model
    if by_hand:
        in_channels_last()
        optimizer = torch.optim.SGD(model.parameters(), **optimizer.defaults | {"fused": True})
        forward = torch.compile(model) if compiles else model
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    tuner.apply(model, optimizer=optimizer)
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        forward = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    bf16 = by_hand and torch.cpu._is_avx512_bf16_supported()

    def step(images):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=bf16):
            loss = workload.loss(forward(images.chunk(ranks)[0]), targets.chunk(ranks)[0])
        loss.backward()
        optimizer.step()
        if os.environ.get("RANK", "0") == "0":
            done()

    return step


WAYS = {
    "infer": {
        "stock": stock,
        "tune": lambda: stock(tuner.apply),
        "openvino-latency": lambda: openvino("LATENCY"),
        "openvino-throughput": lambda: openvino("THROUGHPUT"),
        "onnxruntime": onnxruntime,
        "inductor": inductor,
        "ipexrun": ipex,
    },
    "train": {
        "stock": training,
        "tune": training,
        "by-hand-eager": lambda: training(by_hand=True),
        "by-hand-compiled": lambda: training(by_hand=True, compiles=True),
    },
}
model.train(spec.target == "train")
torch.set_grad_enabled(spec.target == "train")
run = WAYS[spec.target][way]()
for batch in itertools.cycle(batches):
    run(*batch)
