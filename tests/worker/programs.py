"""Runs a program under the hook, as in production."""

import json
import subprocess
import sys

from tests.helpers import environment, write
from tests.worker.support import require
from tuner._runtime import SITE_FOLDER

START = """
import json, sys, torch
from torch import nn

def uses(model):
    return model._compiled_call_impl._context.uses

def network():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 64), nn.Linear(64, 4)).eval()

def at_any_speed():
    # So small a model would otherwise leave the fast path as the slower one.
    sys.modules["tuner._runtime.fast_path.audit"]._SLOWER = float("inf")

torch.set_grad_enabled(False)
"""


def start(code, *arguments, **variables):
    require(variables.get("TUNE_BACKEND", "eager"))
    env = environment({"TUNE_HOOK": SITE_FOLDER, "PYTHONPATH": SITE_FOLDER, **variables})
    command = [sys.executable, write("program.py", START + code), *arguments]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def result(process):
    printed, said = process.communicate(timeout=600)
    assert process.returncode == 0, said
    return json.loads(printed.splitlines()[-1]), said
