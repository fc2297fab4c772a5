"""Applies dtype, backend and memory format to a model. Trials and `tuner.apply` both come here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._backends import BACKENDS
from tuner._backends.interface import Source
from tuner._backends.tensors import map_tensors, tensors_in
from tuner._worker.options import ModelOptions
from tuner._worker.quantize import quantize

_REDUCED = {torch.bfloat16: "bf16", torch.float16: "fp16"}

# What was seen to happen in this process, for the proof.
observed: dict[str, Any] = {}


def prepare(
    model: Module, example: Any, options: ModelOptions, optimizer: Optimizer | None, calibration: Iterable[Any]
) -> tuple[Module, Optimizer | None]:
    _check_request(model, example, options, optimizer)
    reduced = next((dtype for dtype, name in _REDUCED.items() if name == options.dtype), None)
    observed.update(dtype="fp32", backend=options.backend)
    backend = BACKENDS[options.backend]
    channels_last = options.channels_last or backend.needs_ipex
    if options.channels_last:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if options.dtype == "int8":
        model = quantize(model, example, calibration)
        if any("quantized" in type(module).__module__ for module in model.modules()):
            observed["dtype"] = "int8"

    def convert(module: Module) -> Module:
        if reduced or channels_last:
            # On the instance rather than in a wrapper module, so that state_dict keys and attributes stay as they are.
            module.forward = _ConvertingForward(module.forward, reduced, channels_last)
        return module

    source = Source(model, optimizer, example, reduced, convert)
    return backend.prepare(source), source.optimizer


def _check_request(model: Module, example: Any, options: ModelOptions, optimizer: Optimizer | None) -> None:
    asked = f"backend {options.backend} with {options.dtype}"
    backend = BACKENDS[options.backend]
    frozen = not backend.trains or options.dtype == "int8"
    if frozen and optimizer is not None:
        raise ValueError(f"{asked} is for inference, but tuner.apply was given an optimizer")
    if frozen and example is None:
        raise ValueError(f"{asked} needs an example batch: tuner.apply(model, example)")
    if (frozen or backend.needs_ipex) and model.training and optimizer is None:
        raise ValueError(f"{asked} needs model.eval() before tuner.apply, or optimizer=... for training")


class _ConvertingForward:
    """Converts inputs on the way in and outputs on the way out, so that callers need no change."""

    def __init__(self, forward: Callable[..., Any], reduced: torch.dtype | None, channels_last: bool) -> None:
        self._forward, self._reduced, self._channels_last = forward, reduced, channels_last
        self._watched = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._channels_last:
            args = tuple(map(_to_channels_last, args))
            kwargs = {name: _to_channels_last(value) for name, value in kwargs.items()}
        if self._reduced is None:
            return map_tensors(_to_plain, self._forward(*args, **kwargs))
        # The cache of cast weights cannot be traced.
        tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        with torch.autocast("cpu", self._reduced, cache_enabled=not tracing):
            if self._watched:
                outputs = self._forward(*args, **kwargs)
            else:
                with _watching_dtypes():
                    outputs = self._forward(*args, **kwargs)
                _note_dtype(None, None, outputs)
                self._watched = True
        return map_tensors(_to_plain, outputs)


def _to_channels_last(value: Any) -> Any:
    is_image = isinstance(value, torch.Tensor) and value.dim() == 4
    return value.contiguous(memory_format=torch.channels_last) if is_image else value


def _to_plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.float() if tensor.dtype in _REDUCED else tensor
    return tensor.contiguous() if tensor.dim() == 4 else tensor


def _note_dtype(module: object, inputs: object, outputs: Any) -> None:
    for tensor in tensors_in(outputs):
        if tensor.dtype in _REDUCED:
            observed["dtype"] = _REDUCED[tensor.dtype]


@contextlib.contextmanager
def _watching_dtypes() -> Iterator[None]:
    with torch.nn.modules.module.register_module_forward_hook(_note_dtype):
        yield
