"""One instance of a trial of a built-in workload or a model factory."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import os
import sys
import time
from collections.abc import Iterator

from tuner._core.folders import cache_folder
from tuner._core.messages import decode
from tuner._worker.protocol import WorkloadSpec
from tuner._worker.step_control import StepControl


def _ensure_bytecode() -> None:
    """Without bytecode on disk, as after an install by uv, every trial would compile torch's source again."""
    spec = importlib.util.find_spec("torch")
    if spec is not None and spec.cached and not os.path.exists(spec.cached):
        sys.pycache_prefix = os.path.join(cache_folder(), "bytecode")
        sys.dont_write_bytecode = False


@contextlib.contextmanager
def _on_any_cpu() -> Iterator[None]:
    """GNU's binding puts every main thread on the same CPU as torch loads, where their imports would queue."""
    allowed = os.sched_getaffinity(0)
    import torch  # noqa: F401

    bound = os.sched_getaffinity(0)
    if bound == allowed:
        yield
        return
    os.sched_setaffinity(0, allowed)
    yield
    os.sched_setaffinity(0, bound)


def main() -> None:
    spec: WorkloadSpec = decode(sys.argv[1])
    control = StepControl(lambda: loop.facts(), lambda: loop.check(), lambda: loop.survey())
    _ensure_bytecode()
    # Imports create millions of objects and no garbage.
    gc.disable()
    # A factory's imports may size pools by the CPUs that they see, so they run as they will in production.
    with contextlib.nullcontext() if spec.file else _on_any_cpu():
        from tuner._worker import workloads
        from tuner._worker.generation_loop import GenerationLoop
        from tuner._worker.loop import Loop

        build = workloads.load(spec)
    control.imported_at = time.monotonic()
    loop: Loop = (GenerationLoop if spec.generation else Loop)(build(), spec, control)
    control.prepared_at = time.monotonic()
    gc.freeze()
    gc.enable()
    loop.run()
