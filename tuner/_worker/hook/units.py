"""Finds, on the stack, the call that a model's call is only a part of: one of `generate`, `encode` or a pipeline."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch

from tuner._worker.hook.batches import shape_of_batch

# A program that calls `forward` itself shows torch only the calls of that model's layers.
_METHODS = frozenset(("generate", "encode", "predict", "transcribe", "forward"))
_PIPELINES = ("Pipeline", "DiffusionPipeline")


def enclosing_unit() -> FrameType | None:
    """The outermost such call."""
    found, frame = None, sys._getframe(1).f_back
    while frame is not None:
        name = frame.f_code.co_name
        if name in _METHODS and isinstance(_owner(frame), torch.nn.Module):
            found = frame
        elif name == "__call__" and "pipeline" in frame.f_code.co_filename:
            found = frame if any(cls.__name__ in _PIPELINES for cls in type(_owner(frame)).__mro__) else found
        frame = frame.f_back
    return found


def is_generating() -> bool:
    """Whether the model that is being called is writing text."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(each.f_code.co_name == "generate" and isinstance(_owner(each), torch.nn.Module) for each in frames)


def name_of(unit: FrameType) -> str:
    owner, method = type(_owner(unit)).__name__, unit.f_code.co_name
    return owner if method == "__call__" else f"{owner}.{method}"


def samples_of(unit: FrameType) -> int | None:
    arguments = inspect.getargvalues(unit)
    # By now `generate` has taken its inputs apart, and a beam search has multiplied them.
    if unit.f_code.co_name == "generate" and isinstance(size := arguments.locals.get("batch_size"), int):
        return size
    given = [arguments.locals.get(name) for name in arguments.args[1:]]
    given += arguments.locals.get(arguments.varargs or "", ())
    first = next((value for value in given if value is not None), None)
    if isinstance(first, (str, bytes)) or hasattr(first, "getbands"):
        return 1
    if shape := shape_of_batch(first):
        return shape[0]
    # A pipeline takes several inputs only as a list or a stream, so a recording's array or a question's fields are one.
    if unit.f_code.co_name == "__call__" and (isinstance(first, Mapping) or hasattr(first, "ndim")):
        return 1
    return len(first) if isinstance(first, list) else None


def _owner(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
