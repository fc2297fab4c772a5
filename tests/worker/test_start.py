"""What makes a trial's start shorter must not change what it computes."""

import subprocess
import sys

import pytest

from tests.helpers import CPUS, REPOSITORY, environment, needs_two_cpus
from tests.worker.support import require

pytestmark = pytest.mark.thorough

TRAINS = """
import contextlib, sys, torch
from tuner._worker.deferred_compiler import deferring_compiler

with deferring_compiler() if sys.argv[1] == "deferred" else contextlib.nullcontext():
    import tuner

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
optimizer, rows = torch.optim.Adam(model.parameters(), 0.1), torch.randn(4, 8)
tuner.apply(model, rows, optimizer=optimizer)
for _ in range(3):
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    optimizer.step()
print("torch._dynamo" in sys.modules)
print(model(rows).tolist())
graphs = []
print(torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(rows).sum(), len(graphs))
"""
LOADS = """
import os, sys, psutil
from tuner._runtime.backends import BACKENDS

os.environ.pop("TORCH_WARM_POOL", None)  # Left by backends that other tests have loaded.
BACKENDS[sys.argv[1]].load()
from torch._inductor import config

print(len(psutil.Process().children()), config.compile_threads)
"""
COMPILERS = """
import os, torch
from torch._inductor.async_compile import AsyncCompile
from tuner._runtime.backends.compile import _free_compilers

torch.ones(999, 999).exp()
_free_compilers()
print(len(os.sched_getaffinity(0)), sorted(AsyncCompile.pool().submit(os.sched_getaffinity, 0).result()))
"""


def printed(code, *arguments, **variables):
    env = environment({"PYTHONPATH": str(REPOSITORY), **variables})
    done = subprocess.run([sys.executable, "-c", code, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_training_gives_the_same_weights_without_the_compiler_which_still_works_when_it_is_asked_for():
    deferred, plain = (printed(TRAINS, how, TUNE_FUSED_OPTIMIZER="true") for how in ("deferred", "plain"))
    assert (deferred[0], plain[0]) == ("False", "True")
    assert deferred[1:] == plain[1:] and deferred[2].endswith(" 1")


@needs_two_cpus
@pytest.mark.parametrize("backend", ["ipex", "compile"])
def test_loading_a_backend_starts_no_process_and_leaves_a_later_compilation_its_threads(backend):
    require(backend)
    assert printed(LOADS, backend) == [f"0 {min(32, len(CPUS))}"]


@needs_two_cpus
def test_compilers_get_every_cpu_while_openmp_binds_the_main_thread():
    count = str(len(CPUS))
    assert printed(COMPILERS, OMP_PLACES="threads", OMP_PROC_BIND="true", OMP_NUM_THREADS=count) == [f"1 {list(CPUS)}"]
