"""OpenVINO's runtime, with NNCF for int8."""

from __future__ import annotations

import functools
import importlib
import os
import queue
from importlib import metadata
from pathlib import Path
from typing import Any

from tuner._runtime.backends.interface import Backend, Kept, Runner, Source
from tuner._runtime.base.imports import hidden

_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "int8": "f32"}
_FILE = "model.xml"
# The one core, with the process that made it.
_cores: list[tuple[int, Any]] = []


@functools.cache
def load(name: str = "openvino") -> Any:
    # Both OpenVINO and NNCF report to their makers when they are imported, unless this package is missing.
    with hidden("openvino_telemetry"):
        return importlib.import_module(name)


@functools.cache
def core() -> Any:
    """It is never dropped. Its CPU plug-in would be unloaded, and with it the stack on which signals are handled."""
    from tuner._runtime.backends.support.forks import Native

    _cores.append((os.getpid(), Native(load().Core())))
    return _cores[0][1].value


def is_inherited() -> bool:
    """Whether this process is a fork of one that had used OpenVINO."""
    return bool(_cores) and _cores[0][0] != os.getpid()


def _convert(
    program: Any, shapes: list[list[int]], calibration: list[Any], folder: Path, kept: Kept | None = None
) -> None:
    from tuner._runtime.backends.support import openvino_int8

    ov = load()
    with hidden("openvino_telemetry"):
        model = ov.convert_model(program)
        model.reshape(dict(enumerate(map(ov.PartialShape, shapes))))
        model = openvino_int8.quantized(model, calibration, kept and kept.aim) if calibration else model
        file = folder / (f"{kept.path.name}.xml" if kept else _FILE)
        ov.save_model(model, file, compress_to_fp16=False)
        try_on_one_thread(file)


def try_on_one_thread(file: Path) -> None:
    """Compiling some models for one thread crashes. In the converter, that does not cost the program."""
    core().compile_model(file, "CPU", {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"})


def _file_of(source: Source) -> Path:
    from tuner._runtime.backends.support.exporting import convert_into, folder_for
    from tuner._runtime.backends.support.openvino_int8 import saturates

    if kept := source.kept:
        if not (file := kept.path.with_suffix(".xml")).exists():
            convert_into(source, functools.partial(_convert, kept=kept), file.parent)
        return file
    versions = load().__version__, (metadata.version("nncf"), saturates()) if source.dtype == "int8" else None
    return folder_for(source, _convert, versions) / _FILE


def _prepare(source: Source) -> Runner:
    import torch

    from tuner._runtime.backends.support.openvino_model import Model

    ov, model = load(), Model(_file_of(source), source.dtype, streams=source.streams)
    # A stream runs one request at a time, so any further threads wait for one.
    free: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for _ in range(source.streams):
        free.put(model.request())

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        # The request does not keep these alive.
        arrays, own = [tensor.detach().contiguous().numpy() for tensor in tensors], free.get()
        try:
            for index, array in enumerate(arrays):
                own.value.set_input_tensor(index, ov.Tensor(array, shared_memory=True))
            model.infer(own.value)
            # The request writes its next outputs to the same memory.
            return [torch.from_numpy(output.data.copy()) for output in own.value.output_tensors]
        finally:
            free.put(own)

    vars(run).update(report=model.report)
    return run


def properties(dtype: str, streams: int = 1) -> dict[str, Any]:
    """Left alone, OpenVINO picks bf16 where it can, sizes its pool to the machine and pins it."""
    import torch

    from tuner._runtime.backends.support.denormals import is_flushing
    from tuner._runtime.backends.support.streams import streams_for

    threads = torch.get_num_threads()
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": streams,
        "INFERENCE_NUM_THREADS": threads,
        # Its threads are not those of our streams, so it must hold them to their cores itself.
        "ENABLE_CPU_PINNING": streams > 1 and streams_for(streams).are_held,
        "ENABLE_HYPER_THREADING": threads >= len(os.sched_getaffinity(0)),
        "INFERENCE_PRECISION_HINT": _PRECISIONS[dtype],
        # It keeps a kernel for each layer and shape. Its own limit of 5,000 can take a gigabyte.
        "CPU_RUNTIME_CACHE_CAPACITY": 2048,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "CPU_DENORMALS_OPTIMIZATION": is_flushing(),
    }


BACKEND = Backend(
    "openvino",
    _prepare,
    lambda observed: any(report.runtime == "openvino" for report in observed.reports),
    load,
    dtypes=tuple(_PRECISIONS),
    captures=True,
    decodes=True,
    has_streams=True,
    packages=("openvino", "nncf"),
    chooses_memory_format=True,
    own_runtime=True,
    # With another malloc preloaded, its CPU plug-in frees memory to the wrong one and aborts.
    needs_system_malloc=True,
)
