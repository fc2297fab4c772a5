"""Tells which one of a model's outputs reaches the program, where a library's own loop drops the others."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

# As a keyword of a captured call, it names that output.
WANTED = "=wanted"
EMBEDDING = "sentence_embedding"


class _Replayed(threading.local):
    name: str | None = None


_REPLAYED = _Replayed()


def wanted_output() -> str | None:
    """Of the call that is being made. sentence-transformers hands on only the embedding, or only the score."""
    frame: Any = sys._getframe(1) if "sentence_transformers" in sys.modules else None
    while frame and str(frame.f_globals.get("__name__")).startswith(("tuner.", "torch.")):
        frame = frame.f_back
    if frame is None or not str(frame.f_globals.get("__name__")).startswith("sentence_transformers."):
        return _REPLAYED.name
    method, owner = frame.f_code.co_name, [cls.__name__ for cls in type(frame.f_locals.get("self")).__mro__]
    if "SentenceTransformer" in owner and frame.f_locals.get("output_value") == EMBEDDING:
        return EMBEDDING
    return "scores" if method in ("predict", "_inference") and "CrossEncoder" in owner else None


def reaching_the_program(outputs: Any) -> Any:
    name = wanted_output()
    return {name: outputs[name]} if isinstance(outputs, Mapping) and name in outputs else outputs


@contextlib.contextmanager
def replaying(name: str | None) -> Iterator[None]:
    """A call that is made again counts as it did for the program."""
    _REPLAYED.name = name
    try:
        yield
    finally:
        _REPLAYED.name = None
