"""One instance of a trial of a built-in workload or a model factory."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.util
import os
import sys

from tuner._runtime.base.folders import cache_folder
from tuner._runtime.base.messages import decode
from tuner._worker.protocol import WorkloadSpec


def _ensure_bytecode() -> None:
    """Without bytecode on disk, as after an install by uv, every trial would compile torch's source again."""
    spec = importlib.util.find_spec("torch")
    if spec is not None and spec.cached and not os.path.exists(spec.cached):
        sys.pycache_prefix = os.path.join(cache_folder(), "bytecode")
        sys.dont_write_bytecode = False


class _OnAnyCpu:
    """GNU's binding puts every main thread on the same CPU as torch loads, where their imports would queue.

    It finds no modules. As a finder it hears of each import, and so of the first after torch has counted its threads.
    """

    def __enter__(self) -> None:
        self._allowed = os.sched_getaffinity(0)
        self._bound: set[int] | None = None
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._bound is None and "_C" in vars(sys.modules.get("torch", self)):
            self._bound = os.sched_getaffinity(0)
            os.sched_setaffinity(0, self._allowed)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)
        os.sched_setaffinity(0, self._bound or self._allowed)


def main() -> None:
    spec: WorkloadSpec = decode(sys.argv[1])
    _ensure_bytecode()
    # Imports create millions of objects and no garbage.
    gc.disable()
    # A factory's imports may size pools by the CPUs that they see, so they run as they will in production.
    with contextlib.nullcontext() if spec.file else _OnAnyCpu():
        from tuner._worker import workloads
        from tuner._worker.contexts import keep_contexts
        from tuner._worker.generation_loop import GenerationLoop
        from tuner._worker.loop import Loop
        from tuner._worker.stored.capture import StoredCapture

        stored = functools.partial(StoredCapture, spec.graphs, spec.is_unchecked) if spec.graphs else None
        keep_contexts(schedules_audits=False, new_capture=stored)
        build = workloads.load(spec)
    loop = (GenerationLoop if spec.generation else Loop)(build(), spec)
    gc.freeze()
    gc.enable()
    loop.run()
