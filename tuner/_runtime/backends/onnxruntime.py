"""ONNX Runtime's CPU provider."""

from __future__ import annotations

import importlib
import os
from importlib import metadata
from pathlib import Path
from typing import Any

from tuner._runtime.backends.interface import Backend, Runner, RuntimeReport, Source

_PACKAGES = ("onnxruntime", "onnx", "onnxscript")


def _import() -> Any:
    # Its Linux builds report to their makers unless this is set before the import.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = importlib.import_module("onnxruntime")
    runtime.disable_telemetry_events()
    return runtime


def _convert(program: Any, shapes: list[list[int]], calibration: list[Any], folder: Path) -> None:
    import torch

    converted: Any = torch.onnx.export(program, dynamo=True, verbose=False)
    converted.save(folder / "model.onnx", external_data=True)


def _prepare(source: Source) -> Runner:
    import torch

    from tuner._runtime.backends.support.denormals import is_flushing
    from tuner._runtime.backends.support.exporting import folder_for
    from tuner._runtime.backends.support.forks import Native

    runtime = _import()
    options = runtime.SessionOptions()
    # Without a count, it sizes its pool to the machine and pins it there, whatever the process's mask.
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.set_denormal_as_zero", str(int(is_flushing())))

    file = folder_for(source, _convert, [*map(metadata.version, _PACKAGES)]) / "model.onnx"
    session = Native(runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"]))
    names = [each.name for each in session.value.get_inputs()]

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        feed = {name: tensor.detach().contiguous().numpy() for name, tensor in zip(names, tensors)}
        return [torch.from_numpy(output) for output in session.value.run(None, feed)]

    def report() -> RuntimeReport:
        return RuntimeReport("onnxruntime", session.value.get_session_options().intra_op_num_threads, [])

    vars(run).update(report=report)
    return run


BACKEND = Backend(
    "onnxruntime",
    _prepare,
    lambda observed: any(report.runtime == "onnxruntime" for report in observed.reports),
    _import,
    dtypes=("fp32",),
    captures=True,
    packages=_PACKAGES,
    chooses_memory_format=True,
    own_runtime=True,
)
