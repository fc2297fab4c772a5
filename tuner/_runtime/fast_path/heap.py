"""Keeps the heap from growing in a program whose shapes never repeat.

Kernels for each new shape are cached between its large buffers, and glibc then cannot reuse the gaps.
"""

from __future__ import annotations

import ctypes
from collections.abc import Hashable

_SHAPES_A_TRIM = 64
_REMEMBERED_SHAPES = 4096
_seen: set[Hashable] = set()
# musl has none.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", int)


def note_shape(shape: Hashable) -> None:
    if shape not in _seen:
        if len(_seen) >= _REMEMBERED_SHAPES:
            _seen.clear()
        _seen.add(shape)
        if len(_seen) % _SHAPES_A_TRIM == 0:
            _trim(0)
