"""Real PyTorch in real trial processes."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.browser import check_report
from tests.helpers import REPOSITORY, lines_of, needs_ipex, needs_two_cpus, stored_trials, tune, tune_json, write
from tests.measuring import applied, measure
from tuner._host.detect import detect
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of
from tuner._measure.scenarios.model import with_workload

pytestmark = pytest.mark.thorough

LEVELS = detect().isa_levels
HAS_BF16 = "AVX512_CORE" in LEVELS
# On a noisy machine an open confirmation goes on for minutes, and no test here needs its verdict.
# The trials themselves must fit on a slow one.
BRIEFLY = ("--timeout", "80s")


def workload(name, target="infer", **fields):
    return with_workload(Job("workload", sys.executable, os.getcwd(), target, **fields), name)


@needs_ipex
@needs_two_cpus
def test_a_training_study_with_ipex():
    write("s.toml", "[settings]\nbackend = 'ipex'\nopenmp = 'intel'")
    result = tune_json("--target", "train", "--workload", "mlp", "--space", "s.toml", *BRIEFLY)
    baseline, ipex = (trial.user_attrs for trial in stored_trials("mlp-train"))
    assert (baseline["applied"]["openmp"], baseline["applied"]["backend"]) == ("gnu", "eager")
    assert (ipex["applied"]["openmp"], ipex["applied"]["backend"]) == ("intel", "ipex")
    assert {row["backend"]: row["error"] is None for row in result["backends"]} == {"eager": True, "ipex": False}
    assert result["trials"]["failed"] == 0 and Path(result["env_file"]).exists()


def test_an_inference_study_on_an_interpreter_that_holds_only_torch():
    python = os.environ.get("TUNE_TEST_STOCK_PYTHON") or pytest.skip("make test sets up the interpreter")
    write("s.toml", "[settings]\ndtype = 'int8'\nbackend = 'openvino'")
    result = tune_json("--target", "infer", "--workload", "mlp", "--python", python, "--space", "s.toml", *BRIEFLY)
    check_report()
    assert any("IPEX was not tried" in warning for warning in result["warnings"])
    assert stored_trials("mlp-infer")[1].user_attrs["applied"]["dtype"] == "int8"
    ask = "from importlib.metadata import version; print(version('torch'))"
    assert (
        f"torch {subprocess.check_output([python, '-c', ask], text=True).strip()}"
        in Path(result["env_file"]).read_text()
    )


@needs_two_cpus
@pytest.mark.skipif("AVX2" not in LEVELS, reason="needs x86")
def test_runtime_settings_are_seen_applied():
    sets = ["threads_per_instance=2", "omp_proc_bind=close", "isa=AVX2", "allocator=glibc_tuned", "backend=traced"]
    measurement = measure(workload("mlp"), *sets, fresh=True, profile=True)
    assert (
        applied(measurement).items()
        >= {"threads": "2", "isa": "AVX2", "allocator": "glibc_tuned", "openmp": "gnu"}.items()
    )
    assert measurement.reference.applied["allocator"] == "system"
    assert measurement.sample.memory > 50 << 20 and "aten::addmm" in measurement.reference.operators


@pytest.mark.skipif("AVX512_CORE_AMX" not in LEVELS, reason="this CPU has no AMX")
def test_bf16_on_amx():
    assert applied(measure(workload("mlp"), "dtype=bf16", "isa=AVX512_CORE_AMX"))["isa"] == "AVX512_CORE_AMX"


@needs_two_cpus
def test_training_instances_are_ranks_at_the_same_global_batch():
    measurement = measure(workload("mlp", "train"), "instances_per_socket=2")
    assert applied(measurement) and len(measurement.sample.instance_cpus) >= 2
    assert measurement.sample.batch == measurement.reference.batch == 32


def test_a_library_that_does_not_load_fails_the_trial():
    job = workload("mlp")
    host = scenario_of(job).survey()
    broken = replace(host.software, libraries={"jemalloc": os.path.abspath(write("libjemalloc.so.2", "text"))})
    failure = measure(job, "allocator=jemalloc", host=replace(host, software=broken)).failure
    assert (failure.cause, failure.detail) == (
        "mismatch",
        "asked for allocator=jemalloc, but the process ran with system",
    )


def test_the_accuracy_gate_stops_a_dtype_past_the_tolerance():
    assert measure(workload("mlp", tolerance=1e-5), "dtype=int8", "backend=openvino").failure.cause == "accuracy"


def test_a_factory_with_its_own_accuracy_and_a_loss_that_is_nan():
    factory = """import torch, tuner
def build():
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    exact = model(x).detach()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    accuracy = lambda model: float(model(x).equal(exact))
    return tuner.Workload(model, x, loss=lambda y: y.sum() / 0, optimizer=optimizer, accuracy=accuracy)
"""
    name = f"{write('model.py', factory)}:build"
    assert "its accuracy moved 100.00%" in measure(workload(name), "dtype=bf16").failure.detail
    assert measure(workload(name, "train")).failure.cause == "nan"
    assert "Did you mean 'build'" in tune("--target", "infer", "--workload", "model.py:biuld", code=2).stderr


def images(kind):
    import numpy as np
    from PIL import Image

    if kind == "cifar":
        Path("data").mkdir()
        Path("data/data_batch_1.bin").write_bytes((b"\3" + bytes(range(256)) * 12) * 8)
    for index in range(4 * (kind == "folder")):
        Path(f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((40, 50, 3), index * 60, np.uint8)).save(f"data/{index % 2}/{index}.png")
    return os.path.abspath("data")


@pytest.mark.parametrize(
    ("kind", "target"), [("folder", "train"), pytest.param("cifar", "infer", marks=pytest.mark.slow)]
)
def test_images_on_disk_with_loader_workers(kind, target):
    assert applied(measure(workload("squeezenet1_1", target, data=images(kind)), "loader_workers=1"))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("dien", "train"),
        ("tensor-ops", "infer"),
        (f"{REPOSITORY}/examples/factory.py:build", "infer"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("dien", "infer"), ("tensor-ops", "train"), ("bert", "train"), ("bert", "infer")]
        ),
    ],
    ids=os.path.basename,
)
def test_workloads_run(name, target):
    dtype = "bf16" if HAS_BF16 else "fp32"
    assert (
        applied(
            measure(workload(name, target), f"dtype={dtype}", "backend=" + ("traced" if target == "infer" else "eager"))
        )["dtype"]
        == dtype
    )


@pytest.mark.slow
def test_the_gate_on_real_weights():
    job = workload("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert applied(measure(job, "dtype=bf16", "backend=traced"))["error against fp32"] != "0.00%"
    assert measure(replace(job, tolerance=0.001), "dtype=int8", "backend=openvino").failure.cause == "accuracy"


@pytest.mark.slow
def test_torch_compile():
    assert applied(measure(workload("mlp", "train"), "backend=compile"))["backend"] == "compile"


def test_a_setting_that_did_nothing_is_a_mismatch():
    failure = measure(workload("mlp"), "channels_last=true").failure
    assert (failure.cause, "no convolution in that format" in failure.detail) == ("mismatch", True)


def test_lbfgs_trains_with_denormals_flushed():
    factory = """import torch, tuner
def build():
    model, x = torch.nn.Conv3d(2, 2, 3), torch.randn(4, 2, 4, 4, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2)
    return tuner.Workload(model, x, loss=lambda y: (y - 1).square().mean(), optimizer=optimizer)
"""
    job = workload(f"{write('model.py', factory)}:build", "train")
    assert applied(measure(job, "channels_last=true", "flush_denormal=true"))["denormals"] == "flushed"


def test_apply_does_nothing_without_the_variables_and_the_same_as_a_trial_with_them():
    code = """import torch, tuner
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()).eval()
x = torch.randn(2, 3, 8, 8)
exact = model(x)
tuned = tuner.apply(model, x)
with torch.no_grad():
    y = tuned(x)
print(tuned is model, y.equal(exact), y.allclose(exact, atol=0.05), y.dtype, y.is_contiguous(), file=open('seen', 'a'))
"""
    for text in ("", "TUNE_DTYPE=bf16\nTUNE_BACKEND=traced\nTUNE_CHANNELS_LAST=true"):
        tune("run", write("best.env", text), "--", sys.executable, "-c", code)
    assert lines_of("seen") == ["True True True torch.float32 True", "True False True torch.float32 True"]
