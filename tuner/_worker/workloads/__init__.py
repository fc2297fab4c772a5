"""The built-in workloads, and the way to a user's factory."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import random
import sys
from contextlib import nullcontext
from typing import Any, Callable

import torch

from tuner._runtime.api import Workload
from tuner._runtime.backends import BACKENDS
from tuner._runtime.options import ModelOptions
from tuner._worker.deferred_compiler import deferring_compiler
from tuner._worker.protocol import WorkloadSpec


def load(spec: WorkloadSpec) -> Callable[[], Workload]:
    """Do all the importing, and return the function that builds the workload."""
    options = ModelOptions.from_environment()
    has_graph = spec.graphs and os.listdir(spec.graphs)
    needs_compiler = spec.keeps_sample or (options.changes_calls and not has_graph)
    with deferring_compiler() if spec.is_own and not needs_compiler else nullcontext():
        if spec.file:
            factory = _import_factory(spec.file, spec.name)
        else:
            factory = importlib.import_module(f"{__name__}.{spec.kind}").build
        BACKENDS[options.backend].load()
    offered: dict[str, Any] = (
        {"name": spec.name, "data": spec.data, "generation": spec.generation} if spec.kind != "factory" else {}
    )
    offered["target"] = spec.target
    if "TUNE_BATCH_SIZE" in os.environ:
        offered["batch_size"] = int(os.environ["TUNE_BATCH_SIZE"])

    def build() -> Workload:
        random.seed(0)
        torch.manual_seed(0)
        wanted = inspect.signature(factory).parameters
        workload = factory(**{name: value for name, value in offered.items() if name in wanted})
        if not isinstance(workload, Workload):
            raise TypeError(f"{spec.name} must return tuner.Workload(model, inputs), not {type(workload).__name__}")
        return workload

    return build


def _import_factory(file: str, function: str) -> Any:
    sys.path.insert(0, os.path.dirname(file))
    name = os.path.splitext(os.path.basename(file))[0]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    spec.loader.exec_module(module)
    return getattr(module, function)
