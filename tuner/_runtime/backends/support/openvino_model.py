"""A converted model as OpenVINO runs it."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from tuner._runtime.backends import openvino
from tuner._runtime.backends.interface import Refusal, RuntimeReport
from tuner._runtime.backends.support.forks import Native
from tuner._runtime.backends.support.mapped import Mapped

_LAYERS = ("Convolution", "Deconvolution", "FullyConnected")
_NAMES = {"f32": "fp32", "f16": "fp16", "i8": "int8", "u8": "int8"}


class Model:
    def __init__(self, file: Path, dtype: str, more: dict[str, Any] | None = None, streams: int = 1) -> None:
        ov, core, properties = openvino.load(), openvino.core(), {**openvino.properties(dtype, streams), **(more or {})}
        if openvino.is_inherited():
            if properties["INFERENCE_NUM_THREADS"] > 1:
                raise Refusal("OpenVINO's threads do not survive a fork, so a child needs torch.set_num_threads(1)")
            # It would otherwise hand the work to a thread of the parent's.
            properties["NUM_STREAMS"] = 0
        self._weights, self._has_run = Mapped(file.with_suffix(".bin")), False
        weights = ov.Tensor(openvino.load("numpy").frombuffer(self._weights.memory, "uint8"), shared_memory=True)
        with self._weights.being_copied():
            self._compiled = Native(core.compile_model(core.read_model(file.read_bytes(), weights), "CPU", properties))

    def request(self) -> Native:
        return Native(self._compiled.value.create_infer_request())

    def infer(self, request: Any) -> None:
        """Where sizes are free, OpenVINO lays the weights out only at the first run."""
        with contextlib.nullcontext() if self._has_run else self._weights.being_copied():
            request.infer(share_outputs=True)
        self._has_run = True

    def report(self, *, by_weights: bool = False) -> RuntimeReport:
        """With `by_weights`, a layer that keeps its weights in int8 counts as int8, and any other by its arithmetic."""
        layers = []
        for op in self._compiled.value.get_runtime_model().get_ops():
            if op.get_rt_info()["layerType"].astype(str) in _LAYERS:
                rows, weights = (op.get_input_element_type(index).get_type_name() for index in (0, 1))
                # OpenVINO names a layer after weights of 16 bits, even where it widens them.
                own = weights if weights in ("i8", "u8") else rows
                layers.append(own if by_weights else op.get_rt_info()["runtimePrecision"].astype(str))
        threads = max(1, int(self._compiled.value.get_property("INFERENCE_NUM_THREADS")))
        return RuntimeReport("openvino", threads, [_NAMES.get(name, name) for name in layers])
