"""OpenVINO's runtime, with NNCF for int8."""

from __future__ import annotations

import functools
import importlib
import os
import threading
from importlib import metadata
from pathlib import Path
from typing import Any

from tuner._backends.interface import Backend, Kept, Runner, RuntimeReport, Source
from tuner._core.imports import hidden
from tuner._core.linux import cpu_flags

_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "int8": "f32"}
_FILE = "model.xml"
# NNCF puts one group of layers back into floating point at a time, and runs the calibration batches after each.
_MOST_RESTORED = 24
_RANKING_BATCHES = 6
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


def _convert(
    program: Any, shapes: list[list[int]], calibration: list[Any], folder: Path, kept: Kept | None = None
) -> None:
    ov = load()
    with hidden("openvino_telemetry"):
        model = ov.convert_model(program)
        model.reshape(dict(enumerate(map(ov.PartialShape, shapes))))
        model = _quantized(model, calibration, kept and kept.aim) if calibration else model
        file = folder / (f"{kept.path.name}.xml" if kept else _FILE)
        ov.save_model(model, file, compress_to_fp16=False)
        try_on_one_thread(file)


def try_on_one_thread(file: Path) -> None:
    """Compiling some models for one thread crashes. In the converter, that does not cost the program."""
    core().compile_model(file, "CPU", {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"})


def _compiled(source: Source) -> Any:
    from tuner._backends.support.exporting import convert_into, converted

    def compile_model(file: Path) -> Any:
        return core().compile_model(file, "CPU", properties(source.dtype))

    if kept := source.kept:
        if not (file := kept.path.with_suffix(".xml")).exists():
            convert_into(source, functools.partial(_convert, kept=kept), file.parent)
        return compile_model(file)
    versions = load().__version__, (metadata.version("nncf"), _int8_saturates()) if source.dtype == "int8" else None
    return converted(source, _convert, lambda folder: compile_model(folder / _FILE), versions)


def _prepare(source: Source) -> Runner:
    import torch

    ov, compiled = load(), _compiled(source)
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


def _quantized(model: Any, batches: list[Any], aim: Any) -> Any:
    nncf = load("nncf")
    has_attention = any(op.get_type_name() in ("ScaledDotProductAttention", "MVN") for op in model.get_ops())
    data = nncf.Dataset([[tensor.contiguous().numpy() for tensor in batch] for batch in batches])
    model_type = nncf.ModelType.TRANSFORMER if has_attention else None
    overflow_fix = nncf.OverflowFix.ENABLE if _int8_saturates() else None
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix)
    common = {"subset_size": len(batches), "model_type": model_type}
    if aim is None:
        return nncf.quantize(model, data, **common, advanced_parameters=advanced)
    restoring = nncf.AdvancedAccuracyRestorerParameters(
        max_num_iterations=_MOST_RESTORED, ranking_subset_size=_RANKING_BATCHES, num_ranking_workers=1
    )
    return nncf.quantize_with_accuracy_control(
        model,
        data,
        data,
        _scorer(model, *aim[:2]),
        max_drop=aim[2],
        **common,
        advanced_quantization_parameters=advanced,
        advanced_accuracy_restorer_parameters=restoring,
    )


def _scorer(model: Any, score_rows: Any, task: str) -> Any:
    """For NNCF: how well a model's answers agree with those of this one."""
    import torch

    exact, known = core().compile_model(model, "CPU", properties("fp32")), {}

    def answer(compiled: Any, batch: list[Any]) -> torch.Tensor:
        """Any output of a single number only shows that the others are finite."""
        return torch.from_numpy([each for each in compiled(batch).values() if each.ndim][-1])

    def score(compiled: Any, batches: Any) -> tuple[float, None]:
        batches = list(batches)
        for batch in batches:
            if id(batch) not in known:
                known[id(batch)] = answer(exact, batch)
        got, want = [answer(compiled, each) for each in batches], [known[id(each)] for each in batches]
        return float(score_rows(task, torch.cat(got), torch.cat(want)).mean()), None

    return score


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
    keeps_int8=True,
    packages=("openvino", "nncf"),
    chooses_memory_format=True,
    own_runtime=True,
    # With another malloc preloaded, its CPU plug-in frees memory to the wrong one and aborts.
    needs_system_malloc=True,
)
