"""OpenVINO's runtime, with NNCF for int8."""

from __future__ import annotations

import functools
import importlib
import os
import threading
from importlib import metadata
from pathlib import Path
from typing import Any

from tuner._backends.interface import Backend, Runner, RuntimeReport, Source
from tuner._core.imports import hidden
from tuner._core.linux import cpu_flags

_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "int8": "f32"}
_LAYERS = ("Convolution", "Deconvolution", "FullyConnected")
_NAMES = {"f32": "fp32", "f16": "fp16", "i8": "int8", "u8": "int8"}


@functools.cache
def load(name: str = "openvino") -> Any:
    # Both OpenVINO and NNCF report to their makers when they are imported, unless this package is missing.
    with hidden("openvino_telemetry"):
        return importlib.import_module(name)


@functools.cache
def core() -> Any:
    """It is never dropped. Its CPU plug-in would be unloaded, and with it the stack on which signals are handled."""
    return load().Core()


def _convert(program: Any, shapes: list[list[int]], calibration: list[Any], folder: Path) -> None:
    ov = load()
    with hidden("openvino_telemetry"):
        model = ov.convert_model(program)
        model.reshape(dict(enumerate(map(ov.PartialShape, shapes))))
        model = _quantized(model, calibration) if calibration else model
        ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
        try_on_one_thread(folder / "model.xml")


def try_on_one_thread(file: Path) -> None:
    """Compiling some models for one thread crashes. In the converter, that does not cost the program."""
    core().compile_model(file, "CPU", {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"})


def _prepare(source: Source) -> Runner:
    import torch

    from tuner._backends.support.exporting import converted

    ov = load()

    def compile_model(folder: Path) -> Any:
        return core().compile_model(folder / "model.xml", "CPU", properties(source.dtype))

    versions = ov.__version__, (metadata.version("nncf"), _int8_saturates()) if source.dtype == "int8" else None
    compiled = converted(source, _convert, compile_model, versions)
    requests = threading.local()

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        if not hasattr(requests, "own"):
            requests.own = compiled.create_infer_request()
        request = requests.own
        # The request does not keep these alive.
        arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
        for index, array in enumerate(arrays):
            request.set_input_tensor(index, ov.Tensor(array, shared_memory=True))
        request.infer()
        # The request writes its next outputs to the same memory.
        return [torch.from_numpy(output.data.copy()) for output in request.output_tensors]

    vars(run).update(report=lambda: report(compiled))
    return run


def properties(dtype: str) -> dict[str, Any]:
    """Left alone, OpenVINO picks bf16 where it can, sizes its pool to the machine and pins it."""
    import torch

    from tuner._backends.support.denormals import is_flushing

    threads = torch.get_num_threads()
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
        "ENABLE_HYPER_THREADING": threads >= len(os.sched_getaffinity(0)),
        "INFERENCE_PRECISION_HINT": _PRECISIONS[dtype],
        # It keeps a kernel for each layer and shape. Its own limit of 5,000 can take a gigabyte.
        "CPU_RUNTIME_CACHE_CAPACITY": 2048,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "CPU_DENORMALS_OPTIMIZATION": is_flushing(),
    }


def _int8_saturates() -> bool:
    """Without VNNI, an x86 CPU adds pairs of 8-bit products in 16 bits, where weights of the full range overflow."""
    flags = cpu_flags()
    return "sse" in flags and "vnni" not in flags


def _quantized(model: Any, batches: list[Any]) -> Any:
    nncf = load("nncf")
    has_attention = any(op.get_type_name() in ("ScaledDotProductAttention", "MVN") for op in model.get_ops())
    data = nncf.Dataset([[tensor.contiguous().numpy() for tensor in batch] for batch in batches])
    model_type = nncf.ModelType.TRANSFORMER if has_attention else None
    overflow_fix = nncf.OverflowFix.ENABLE if _int8_saturates() else None
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix)
    return nncf.quantize(model, data, subset_size=len(batches), model_type=model_type, advanced_parameters=advanced)


def report(compiled: Any, *, by_weights: bool = False) -> RuntimeReport:
    """With `by_weights`, a layer that keeps its weights in int8 counts as int8, whatever its arithmetic."""
    layers = []
    for op in compiled.get_runtime_model().get_ops():
        if op.get_rt_info()["layerType"].astype(str) in _LAYERS:
            weights = op.get_input_element_type(1).get_type_name()
            is_narrow = by_weights and weights in ("i8", "u8")
            layers.append(weights if is_narrow else op.get_rt_info()["runtimePrecision"].astype(str))
    threads = int(compiled.get_property("INFERENCE_NUM_THREADS"))
    return RuntimeReport("openvino", threads, [_NAMES.get(name, name) for name in layers])


BACKEND = Backend(
    "openvino",
    _prepare,
    lambda observed: any(report.runtime == "openvino" for report in observed.reports),
    load,
    dtypes=tuple(_PRECISIONS),
    captures=True,
    decodes=True,
    packages=("openvino", "nncf"),
    chooses_memory_format=True,
    own_runtime=True,
    # With another malloc preloaded, its CPU plug-in frees memory to the wrong one and aborts.
    needs_system_malloc=True,
)
