"""The contract that every backend keeps."""

import copy
import inspect
import io
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.helpers import CPUS, REPOSITORY, environment, needs, needs_two_cpus
from tests.worker.support import Images, Text, error, fast, has_bf16, mlp, observed, require, text
from tuner._runtime.backends import BACKENDS

every_backend = pytest.mark.parametrize("backend", BACKENDS)
LOSSY = [
    pytest.param(name, dtype, marks=[has_bf16] * (dtype == "bf16"))
    for name, backend in BACKENDS.items()
    for dtype in ("bf16", "int8")
    if dtype in backend.dtypes
]


@every_backend
@torch.no_grad()
def test_the_model_stays_the_users_and_its_answers_stay_right(backend):
    model, example = Images().eval(), torch.randn(2, 3, 8, 8)
    plain = copy.deepcopy(model)
    context = fast(model, example, backend=backend, channels_last=True)
    first, second = torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8)
    kept = model(first)
    seen = observed(context, lambda: model(second))
    assert (seen.backend, seen.dtype, seen.refusal) == (backend, "fp32", None) and seen.share > 0.2
    # The second call must not have written over the first one's outputs.
    assert all(error(kept[name], want) < 1e-5 and kept[name].is_contiguous() for name, want in plain(first).items())

    assert type(model) is Images and model.describe() == "mine"
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    for (name, ours), (same, theirs) in zip(model.state_dict().items(), plain.state_dict().items(), strict=True):
        assert name == same and ours.equal(theirs) and ours.stride() == theirs.stride()
    torch.save(model, saved := io.BytesIO())
    assert b"tuner" not in saved.getvalue()
    clone = copy.deepcopy(model)
    clone.head.bias += 1
    assert error(clone(first)["logits"], kept["logits"] + 1) < 1e-5

    model.load_state_dict(Images().state_dict())
    plain.load_state_dict(model.state_dict())
    assert error(model(first)["logits"], plain(first)["logits"]) < 1e-5
    assert observed(context, lambda: model(first)).backend == backend


@every_backend
@torch.no_grad()
def test_other_lengths_and_masks_are_right(backend):
    model = Text().eval()
    plain = copy.deepcopy(model)
    context = fast(model, text(6), backend=backend)
    for length, padding in [(6, 2), (9, 0), (3, 1), (17, 9), (30, 4), (12, 5)]:
        batch = text(length, padding)
        assert error(model(**batch), plain(**batch)) < 1e-5
    with pytest.raises(IndexError):
        model(**batch | {"tokens": batch["tokens"] - 50})
    assert context.refusals == []


@pytest.mark.parametrize(("backend", "dtype"), LOSSY)
@torch.no_grad()
def test_a_lossy_dtype_is_seen_to_run_and_returns_fp32(backend, dtype):
    model, batches = mlp(64).eval(), list(torch.randn(5, 32, 64))
    want = model(batches[0])
    context = fast(model, batches[1], calibration=batches[1:], tolerance=0.1, backend=backend, dtype=dtype)
    seen = observed(context, lambda: model(batches[0]))
    assert (seen.backend, seen.dtype, seen.int8_share) == (backend, dtype, 1.0 if dtype == "int8" else None)
    assert model(batches[0]).dtype == torch.float32 and 1e-4 < error(model(batches[0]), want) < 0.1


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "eager"])
@torch.no_grad()
def test_a_backend_whose_code_does_nothing_is_not_seen(backend, monkeypatch):
    idle = replace(BACKENDS[backend], prepare=lambda source: source.piece, prepare_layer=None)
    monkeypatch.setitem(BACKENDS, backend, idle)
    model, example = mlp().eval(), torch.randn(4, 16)
    context = fast(model, example, backend=backend)
    assert observed(context, lambda: model(example)).backend == "eager"


@pytest.mark.parametrize("backend", [name for name, backend in BACKENDS.items() if backend.trains])
def test_training_follows_the_plain_model_through_a_checkpoint(backend):
    images, plain = torch.randn(4, 3, 8, 8), Images()
    model = copy.deepcopy(plain)
    optimizers = [torch.optim.Adam(each.parameters(), lr=0.01) for each in (plain, model)]
    context = fast(model, optimizer=optimizers[1], backend=backend, channels_last=True, fused_optimizer=True)

    def step(model, optimizer):
        optimizer.zero_grad()
        loss = model(images)["logits"].square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    for _ in range(2):
        losses = [[step(*side) for _ in range(3)] for side in zip((plain, model), optimizers, strict=True)]
        assert losses[1] == pytest.approx(losses[0], rel=1e-3)
        assert optimizers[1].state_dict()["param_groups"] == optimizers[0].state_dict()["param_groups"]
        model.load_state_dict(plain.state_dict())
        optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    seen = observed(context, lambda: step(model, optimizers[1]))
    assert (seen.backend, seen.refusal, seen.fused_optimizer) == (backend, None, backend != "ipex")
    assert torch.nn.utils.parameters_to_vector(model.parameters()).numel() > 0
    assert model.features[1].num_batches_tracked == 7


def test_a_model_that_trains_as_one_graph_when_compiled_by_hand_is_one_graph():
    model, images = nn.Sequential(Images().features, nn.Flatten(), nn.Linear(576, 4)), torch.randn(4, 3, 8, 8)
    fast(model, backend="compile", channels_last=True)
    model(images)
    model(images)
    with torch.profiler.profile() as profile:
        model(images)
    assert sum(event.name == "CompiledFunction" for event in profile.events()) == 1


@has_bf16
@torch.no_grad()
def test_bf16_inference_casts_its_weights_once():
    model, example = nn.Linear(100, 30).eval(), torch.randn(4, 100)
    fast(model, example, dtype="bf16")
    with torch.profiler.profile(record_shapes=True) as profile:
        model(example)
    cast = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    assert [4, 100] in cast and [30, 100] not in cast


@torch.no_grad()
def test_channels_last_is_seen_only_where_a_convolution_ran_in_it():
    for model, example, is_seen in [
        (nn.Conv3d(2, 4, 3), torch.randn(2, 2, 5, 5, 5), True),
        (nn.Conv2d(2, 4, 3), torch.randn(2, 2, 5, 5), True),
        (nn.Linear(5, 4), torch.randn(2, 2, 5, 5), False),
    ]:
        context = fast(model.eval(), example, channels_last=True)
        assert observed(context, partial(model, example)).channels_last == is_seen


RUNTIME = """import os, sys, time, torch, tuner
torch.manual_seed(0)
model, x = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(2))).eval(), torch.randn(256, 512)
tuner.apply(model, x)
# Whether it pays is beside the point.
sys.modules["tuner._runtime.fast_path.audit"]._SLOWER = float("inf")
with torch.no_grad():
    cpu, wall = time.process_time(), time.monotonic()
    for _ in range(100):
        model(x)
print((time.process_time() - cpu) / (time.monotonic() - wall) < 1.3, sys.modules.get("openvino_telemetry") is None)
print({tuple(sorted(os.sched_getaffinity(int(task)))) for task in os.listdir("/proc/self/task")})
"""


@needs("strace")
@needs_two_cpus
@pytest.mark.parametrize(("backend", "dtype"), [("openvino", "int8"), ("onnxruntime", "fp32")])
@pytest.mark.thorough
def test_other_runtimes_keep_to_one_thread_pin_nothing_and_send_nothing(backend, dtype, tmp_path):
    require(backend)
    variables = {"TUNE_BACKEND": backend, "TUNE_DTYPE": dtype, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(REPOSITORY)}
    # Telemetry switches itself off in CI, and keeps an identifier in the home folder.
    env = {name: value for name, value in environment(variables).items() if name not in ("CI", "XDG_CACHE_HOME")}
    os.mkdir("home")
    watch = ["strace", "--seccomp-bpf", "-f", "-o", "calls", "-e", "trace=connect,sendto,sendmmsg"]
    done = subprocess.run(
        [*watch, sys.executable, "-c", RUNTIME],
        env=env | {"HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == ["True True", str({tuple(CPUS)})], done.stderr
    assert "tune:" not in done.stderr and "AF_INET" not in Path("calls").read_text()
    assert os.listdir("home") == [".cache"] and os.listdir("home/.cache") == ["tune"]


@pytest.mark.thorough
def test_ipex_does_not_import_transformers_for_a_model_that_has_no_use_for_it():
    require("ipex")
    pytest.importorskip("transformers")
    program = (
        "import sys, torch; from tests.worker.support import fast\n"
        "context = fast(torch.nn.Linear(4, 4).eval(), torch.ones(2, 4), backend='ipex', dtype='bf16')\n"
        "assert context.prepared and 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, check=True)
