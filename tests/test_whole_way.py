"""A real model goes through a study, its export and `tune run`."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import tune, tune_json, write

PROGRAM = """
import json, sys, torch, torchvision, tuner

def build(file="first.pt"):
    model = torchvision.models.mobilenet_v3_small().eval()
    model.load_state_dict(torch.load(file))
    return tuner.Workload(model, torch.randn(1, 3, 96, 96))

if __name__ == "__main__":
    model = tuner.apply(build(sys.argv[1]).model)
    torch.manual_seed(0)
    with torch.no_grad():
        scores = model(torch.randn(1, 3, 96, 96))
    guard = model._compiled_call_impl
    print(json.dumps([scores[0, :8].tolist(), bool(guard and guard._context.uses)]))
"""


def weights(name):
    """With the statistics that batch norms need, or the answers would not follow the inputs."""
    import torch
    import torchvision

    model = torchvision.models.mobilenet_v3_small()
    for module in model.modules():
        module.momentum = 1.0
    model(torch.randn(8, 3, 96, 96))
    torch.save(model.state_dict(), name)
    return name


def test_a_study_of_mobilenet_is_deployed_elsewhere_with_its_converted_model(tmp_path):
    pytest.importorskip("openvino")
    command, first = [sys.executable, write("classify.py", PROGRAM)], weights("first.pt")
    space = write("space.toml", "[settings]\nbackend = ['eager', 'openvino']")
    result = tune_json("--target", "infer", "--workload", "classify.py:build", "--space", space, "--trials", 2)
    assert result["verdict"] == "faster" and result["env"]["TUNE_BACKEND"] == "openvino", result["reason"]
    shutil.move(Path(result["env_file"]).parent, "moved")

    def deployed(env_file, file):
        done = tune("run", env_file, "--", *command, file, env={"XDG_CACHE_HOME": str(tmp_path / "empty")})
        return *json.loads(done.stdout), list(Path("empty").glob("tune/models/*/model.xml"))

    for file, is_converted_anew in ((first, False), (weights("other.pt"), True)):
        want, _, _ = deployed(write("plain.env", "A=1"), file)
        got, was_fast, conversions = deployed("moved/best.env", file)
        assert got == pytest.approx(want, rel=1e-3, abs=1e-5) and was_fast and bool(conversions) == is_converted_anew
