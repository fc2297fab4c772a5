"""A torch that lacks one of the private names that the fast path needs."""

import ast
import json
import re
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY, environment, write
from tuner._runtime import SITE_FOLDER
from tuner._runtime.fast_path import private_names

NAMES = [*private_names.FOR_ANY_GUARD, *private_names.FOR_CAPTURE]
# torch cannot call a module without these, so no program runs.
TORCHS_OWN = ("Module._call_impl", "Module._compiled_call_impl", "_get_tracing_state")
# Each name is hidden in a fork of its own, before anything of tune's is imported.
PROGRAM = """
import contextlib, io, json, os, pkgutil, sys, torch, torch._dynamo

def without(name):
    module, _, path = name.partition(":")
    owner, _, last = path.rpartition(".")
    delattr(pkgutil.resolve_name(f"{module}:{owner}"), last)
    sys.path.insert(0, sys.argv[1])
    os.environ.update(TUNE_HOOK="on", TUNE_BACKEND="traced")
    with contextlib.redirect_stderr(io.StringIO()) as said, torch.no_grad():
        import tune_start, tuner._worker.hook.start, tuner._worker.loop, tuner._worker.watch.watcher

        tune_start._start_hook("tuner._runtime.hook.start")
        model, x = torch.nn.Linear(4, 4).eval(), torch.ones(2, 4)
        is_right = all(model(x).equal(torch.nn.functional.linear(x, model.weight, model.bias)) for _ in range(3))
    print(json.dumps([name, is_right, said.getvalue()]), flush=True)

for name in sys.argv[2:]:
    if not os.fork():
        without(name)
        os._exit(0)
    os.wait()
"""


def test_without_any_one_of_them_the_model_runs_unchanged_and_the_name_is_given():
    names = [name for name in NAMES if not name.endswith(TORCHS_OWN)]
    command = [sys.executable, write("program.py", PROGRAM), SITE_FOLDER, *names]
    done = subprocess.run(command, env=environment({"PYTHONPATH": str(REPOSITORY)}), capture_output=True, text=True)
    results = list(map(json.loads, done.stdout.splitlines()))
    assert [name for name, _, _ in results] == names, done.stderr
    for name, is_right, said in results:
        assert is_right and said.count("tune: ") == 1 and f"lacks {name.replace(':', '.')}," in said, said


def test_this_torch_has_them_all():
    assert private_names.lacking() is None and private_names.lacking_for_capture() is None


@pytest.mark.parametrize(("version", "is_known"), [("2.7.1+cpu", False), ("2.8.0a0+git", True), ("2.10.0", True)])
def test_an_older_torch_is_refused_by_its_version(version, is_known, monkeypatch):
    monkeypatch.setattr("torch.__version__", sys.modules["torch.torch_version"].TorchVersion(version))
    assert (private_names.lacking.__wrapped__() is None) == is_known


def test_every_native_name_that_the_guard_and_the_hook_use_is_listed():
    """A backend's own are used only while it prepares, where any exception leaves the call to the original."""
    files = [file for part in ("fast_path", "hook") for file in (REPOSITORY / "tuner/_runtime" / part).rglob("*.py")]
    source = "".join(ast.unparse(ast.parse(file.read_text())) for file in files)
    used = set(re.findall(r"(?:torch\._C|native)\.(?:_autograd\.)?(\w+)", source)) - {"_dynamo"}
    assert len(used) > 5 and used <= {name.rpartition(".")[2] for name in NAMES}
