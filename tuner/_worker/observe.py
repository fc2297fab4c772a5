"""Tells what a fast path really ran, from a profile of one step and from the runtimes' own reports."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from tuner._runtime.backends.interface import Observed, Operator
from tuner._runtime.backends.support import conversions, denormals
from tuner._runtime.backends.support.layers import REDUCED
from tuner._worker.contexts import CONTEXTS
from tuner._worker.facts import FastPath
from tuner._worker.first_start import at_a_first_start

_INT8_LAYER = re.compile(r"quantized::(linear|conv)")
_FLOAT_LAYER = re.compile(r"aten::(addmm|mm|convolution)$")
_WIDENED_LAYER = re.compile(r"aten::(addmm|mm|convolution)$|mkldnn::_(linear|convolution)_pointwise")
_NAMES = {dtype: name for name, dtype in REDUCED.items()}


class Observation:
    """What ran between each `start` and its `stop`."""

    def __init__(self) -> None:
        self._operators: list[Operator] = []
        self._runners: dict[int, Any] = {}

    def start(self) -> None:
        for context in CONTEXTS:
            context.used = {}
        self._profile = torch.autograd.profiler.profile(use_kineto=True, record_shapes=True)
        self._profile.__enter__()

    def stop(self) -> None:
        self._profile.__exit__(None, None, None)
        results: Any = self._profile.kineto_results
        self._operators += _operators(results.experimental_event_tree())
        for context in CONTEXTS:
            self._runners.update(context.used or {})
            context.used = None

    def fast_path(self) -> FastPath | None:
        """None if no model was given one."""
        if not CONTEXTS:
            return None
        contexts, backend, runners = CONTEXTS, CONTEXTS[0].backend, list(self._runners.values())
        reports = [runner.report() for runner in runners if getattr(runner, "report", None)]
        observed = Observed(self._operators, reports)
        layers = [precision for report in reports for precision in report.layers]
        layers += ["int8" for operator in observed.operators if _INT8_LAYER.match(operator.name)]
        layers += ["float" for operator in observed.operators if _FLOAT_LAYER.match(operator.name)]
        dtypes = {*layers, *(dtype for operator in observed.operators for dtype in operator.dtypes)}
        if contexts[0].options.widens and runners:
            # The program's own tensors keep their 16 bits, so only its layers can show it, here or in a runtime.
            linear = [each.dtypes for each in observed.operators if _WIDENED_LAYER.match(each.name)]
            dtypes = set(layers) if reports or frozenset() in linear else dtypes
        seconds = sum(context.prepare_seconds for context in contexts)
        whole = sum(context.all_seconds for context in contexts)
        return FastPath(
            backend=backend.name if (runners or backend.name == "eager") and backend.recognise(observed) else "eager",
            dtype=next((name for name in ("int8", "bf16", "fp16") if name in dtypes), "fp32"),
            channels_last=any(operator.channels_last for operator in observed.operators if "conv" in operator.name),
            fused_optimizer=observed.ran("aten::_fused_"),
            flush_denormal=denormals.is_flushing(),
            threads=max((report.threads for report in reports), default=None),
            share=min(1.0, sum(context.fast_seconds for context in contexts) / whole) if whole else None,
            int8_share=layers.count("int8") / len(layers) if "int8" in layers else None,
            prepare_seconds=seconds,
            first_prepare_seconds=at_a_first_start(contexts, seconds),
            tolerance=max(context.tolerance.limit for context in contexts),
            refusal=next((reason for context in contexts for reason in context.refusals), None),
            skip_padding=any(context.skipped_padding for context in contexts),
            streams=max(context.streams for context in contexts),
            converted=sorted(conversions.USED),
            is_widened=any(context.is_widened for context in contexts),
            agreement=next((context.agreement for context in contexts if context.agreement), None),
        )


def _operators(events: list[Any], outer_regions: int = 0) -> Iterator[Operator]:
    for event in events:
        fields, regions = event.extra_fields, outer_regions + event.name.startswith("Torch-Compiled Region")
        tensors = [each for each in getattr(fields, "inputs", ()) if hasattr(each, "strides")]
        yield Operator(
            event.name,
            frozenset(_NAMES[tensor.dtype] for tensor in tensors if tensor.dtype in _NAMES),
            any(len(t.strides) in (4, 5) and t.strides[1] == 1 and t.strides[-1] > 1 for t in tensors),
            getattr(getattr(fields, "scope", None), "name", "") == "TORCHSCRIPT_FUNCTION",
            regions,
        )
        yield from _operators(event.children, regions)
