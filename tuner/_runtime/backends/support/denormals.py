"""Numbers too small for a normal float, on which many CPUs compute tens of times slower."""

from __future__ import annotations

import ctypes

import torch

# Larger than fenv_t on any platform.
_ENVIRONMENT_BYTES = 512
# torch gives a thread its own part of an element-wise operation only from this many elements on.
_GRAIN = 32768


def flush() -> None:
    """Count them as zero in this thread, in its OpenMP threads, and in any that it starts later.

    torch sets only the calling thread's mode, so each OpenMP thread is made to load a copy of it.
    """
    torch.set_flush_denormal(True)
    process, libm = ctypes.CDLL(None), ctypes.CDLL("libm.so.6")
    mode = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    if hasattr(process, "GOMP_parallel") and libm.fegetenv(mode) == 0:
        process.GOMP_parallel(libm.fesetenv, mode, torch.get_num_threads(), 0)


def is_flushing() -> bool:
    """Whether every thread that works for this one does."""
    smallest = torch.ones(2 * _GRAIN * torch.get_num_threads(), dtype=torch.int32).view(torch.float32)
    return not (smallest * 3).view(torch.int32).any()


def count_in(tensor: torch.Tensor) -> int:
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided or tensor.is_nested:
        return 0
    magnitude = tensor.detach().view(torch.int32) & 0x7FFFFFFF
    return int(((magnitude > 0) & (magnitude < 0x00800000)).sum())
