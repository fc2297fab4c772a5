"""What production can see of the fast path: TUNE_STATUS, and `tune verify` on a file that was written by hand."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import start, tune, tune_json, wait_until, write
from tests.measuring import program

MODELS = """
class Branching(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x
fast, refused = nn.Conv2d(4, 4, 3).eval(), Branching(4, 4, 3).eval()
os.chdir("/")
with torch.no_grad():
    for _ in range(3):
        fast(torch.ones(2, 4, 8, 8)), refused(torch.ones(2, 4, 8, 8))
    sys.stdin.readline()
    fast.register_forward_hook(lambda *_: print(end=""))
    for _ in range(3):
        fast(torch.ones(2, 4, 8, 8))
"""


def states(file):
    return {each["name"]: each for each in json.loads(file.read_text())["models"]} if file.exists() else {}


def test_the_file_is_current_while_the_program_idles_and_when_it_has_ended():
    write("own.env", "TUNE_HOOK=on\nTUNE_BACKEND=packed\nTUNE_STATUS=status-{pid}.json")
    running = start("run", "own.env", "--", *program(MODELS).command, stdin=subprocess.PIPE)
    file = Path(f"status-{running.pid}.json")
    wait_until(lambda: "branching" in states(file).get("Branching", {}).get("reason", ""), 40)
    assert states(file)["Conv2d"] == {"name": "Conv2d", "state": "fast"}
    running.communicate("\n")
    status = json.loads(file.read_text())
    assert [each["state"] for each in status["models"]] == ["original", "original"]
    assert "cannot be captured" in states(file)["Conv2d"]["reason"] and len(list(Path().glob("status*"))) == 1
    assert 0 < status["fast_share"] < 1 and 1 <= status["audits"] <= 3


def test_a_backend_that_is_missing_is_named_and_the_shells_variable_outlasts_clearing():
    write("own.env", "TUNE_HOOK=on\nTUNE_BACKEND=onnxruntime\nTUNE_CLEAR_INHERITED=true")
    command = program("sys.modules['onnxruntime'] = None\nnn.Linear(4, 4)(torch.ones(2, 4))").command
    tune("run", "own.env", "--", *command, env={"TUNE_STATUS": "status.json"})
    (model,) = states(Path("status.json")).values()
    assert model["state"] == "original" and "onnxruntime cannot be loaded" in model["reason"]
    done = tune("run", "own.env", "--", *command, env={"TUNE_STATUS": "nowhere/status.json"})
    assert done.stderr.count("TUNE_STATUS cannot be written") == 1 and "Traceback" not in done.stderr


@pytest.mark.thorough
def test_a_file_by_hand_must_beat_the_plain_command():
    command = ["--", "sh", "-c", "sleep ${NAP:-0.3}"]
    write("own.env", "NAP=0.05")
    assert tune_json("verify", "own.env", *command)["speedup"]["estimate"] > 2
    assert "Give the command after --" in tune("verify", "own.env", code=2).stderr
    write("own.env", "NAP=0.4")
    assert "do not show a gain" in tune("verify", "own.env", *command, code=1).stdout


@pytest.mark.thorough
def test_a_file_by_hand_fails_for_a_model_that_its_backend_does_not_reach():
    write("own.env", "TUNE_HOOK=on\nTUNE_BACKEND=packed\nTUNE_STATUS=status.json")
    write("loop.py", "import torch\nmodel = torch.nn.LayerNorm(4)\nfor _ in range(500): model(torch.ones(2, 4))")
    failed = tune("verify", "--in-place", "own.env", "--", sys.executable, "loop.py", code=1)
    assert "asked for backend=packed" in failed.stderr and not Path("status.json").exists()
