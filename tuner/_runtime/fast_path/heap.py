"""Gives back the gaps in the heap that glibc cannot reuse, since small objects lie between large buffers."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable

_SHAPES_A_TRIM = 64
_REMEMBERED_SHAPES = 4096
_seen: set[Hashable] = set()
# musl has none.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", int)


def trim() -> None:
    _trim(0)


def note_shape(shape: Hashable) -> None:
    """Kernels are cached for each new shape, so the heap of a program whose shapes never repeat would grow."""
    if shape not in _seen:
        if len(_seen) >= _REMEMBERED_SHAPES:
            _seen.clear()
        _seen.add(shape)
        if len(_seen) % _SHAPES_A_TRIM == 0:
            trim()
