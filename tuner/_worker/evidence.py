"""Asks the running process what it really runs with.

These questions allocate and start threads, which can change later timings, so they come after the measurement.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Generator

from tuner._runtime.base.linux import bound_nodes, descendants, masks_of
from tuner._worker.facts import Evidence, FastPath, ModelSurvey, WorkFacts
from tuner._worker.protocol import Profiled

# Above the largest threshold that glibc adapts to by itself (32 MB), and within one thread's heap (64 MB).
_LARGE_BLOCK = 40 << 20
_IS_MMAPPED = 2
# Enough to rank the operators; the profiler makes each step slow.
_PROFILED_STEPS = 3
# A step that takes this long says enough on its own.
_PROFILED_SECONDS = 0.5
# A few more than the report draws, since the two sides' lists differ.
_TOP_OPERATORS = 12


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("at", ctypes.c_void_p),
    )


class _HeapInfo(ctypes.Structure):
    _fields_ = (("heap_bytes", ctypes.c_int), ("others", ctypes.c_int * 9))


class OneDnnTrace:
    """Captures oneDNN's verbose output, which goes to the C-level stdout."""

    def __init__(self) -> None:
        import torch

        self._stack = contextlib.ExitStack()
        self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._stdout = os.dup(1)
        os.dup2(self._file.fileno(), 1)
        # IPEX carries its own copy of oneDNN.
        ipex = sys.modules.get("intel_extension_for_pytorch")
        for verbose in [torch.backends.mkldnn.verbose, *([ipex.verbose] if ipex else [])]:
            with contextlib.suppress(AssertionError, AttributeError):
                self._stack.enter_context(verbose(1))

    def stop(self) -> str:
        ctypes.CDLL(None).fflush(None)
        os.dup2(self._stdout, 1)
        os.close(self._stdout)
        self._file.seek(0)
        with self._stack:
            return self._file.read(1 << 20).decode(errors="replace")


def collect(
    work: WorkFacts, step_trace: str | None = None, fast_path: FastPath | None = None, survey: ModelSurvey | None = None
) -> Evidence:
    import torch

    trace = OneDnnTrace()
    with contextlib.suppress(RuntimeError):
        # Makes oneDNN name its level, and the OpenMP threads exist, even if the workload needed neither.
        torch.ones(2, 2, dtype=torch.float32).to_mkldnn().relu()
    torch.ones(1 << 20).add_(1)
    isa = re.search(r"cpu,isa:(.*)", (step_trace or "") + trace.stop())
    return Evidence(
        threads=torch.get_num_threads(),
        thread_masks=masks_of(os.listdir("/proc/self/task")),
        child_masks=masks_of(descendants(os.getpid())),
        memory_nodes=bound_nodes() or [],
        openmp_library=_library_of("GOMP_parallel"),
        malloc_library=_library_of("malloc"),
        proc_bind=_call("omp_get_proc_bind"),
        places=_call("omp_get_num_places"),
        blocktime=_call("kmp_get_blocktime"),
        maps_large_blocks=_maps_large_blocks(),
        huge_pages=_asks_for_huge_pages(),
        isa_prose=isa[1].strip() if isa else None,
        reaches_onednn=None if step_trace is None else ",exec," in step_trace,
        fast_path=fast_path,
        survey=survey,
        environment=dict(os.environ),
        work=work,
    )


def profile_steps() -> Generator[None, int, Profiled]:
    """It is sent the samples of each step as that ends."""
    import torch

    samples, began = 0, time.monotonic()
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        for _ in range(_PROFILED_STEPS):
            samples += yield
            if time.monotonic() > began + _PROFILED_SECONDS:
                break
    # torch's own table of averages takes many seconds for a few tokens of a language model.
    nanoseconds: Counter[str] = Counter()
    events = profile.kineto_results.experimental_event_tree()
    while events:
        event = events.pop()
        children = event.children
        nanoseconds[event.name] += event.duration_time_ns - sum(child.duration_time_ns for child in children)
        events += children
    return Profiled({name: own / 1e9 / samples for name, own in nanoseconds.most_common(_TOP_OPERATORS)})


def _library_of(symbol: str) -> str | None:
    """The file whose definition won: a preloaded library can be mapped and still lose."""
    process, info = ctypes.CDLL(None), _SymbolInfo()
    if not hasattr(process, symbol):
        return None
    process.dladdr(ctypes.cast(getattr(process, symbol), ctypes.c_void_p), ctypes.byref(info))
    return os.fsdecode(info.file)


def _call(symbol: str) -> int | None:
    function = getattr(ctypes.CDLL(None), symbol, None)
    return None if function is None else int(function())


def _maps_large_blocks() -> bool | None:
    """Whether glibc's malloc gives a large block its own mapping, as the block's header tells, or grows its heap."""
    if not os.path.basename(_library_of("malloc") or "").startswith(("libc.so", "libc-")):
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.mallinfo.restype = ctypes.c_void_p, _HeapInfo
    heap_bytes = libc.mallinfo().heap_bytes
    with contextlib.ExitStack() as blocks:
        # A block that fits a gap in the heap is never mapped, so the gaps are filled first.
        while libc.mallinfo().heap_bytes == heap_bytes:
            block = libc.malloc(ctypes.c_size_t(_LARGE_BLOCK))
            blocks.callback(libc.free, ctypes.c_void_p(block))
            if ctypes.c_size_t.from_address(block - ctypes.sizeof(ctypes.c_size_t)).value & _IS_MMAPPED:
                return True
    return False


def _asks_for_huge_pages() -> bool:
    import torch

    tensor = torch.empty(_LARGE_BLOCK, dtype=torch.uint8)
    middle = tensor.data_ptr() + _LARGE_BLOCK // 2
    with open("/proc/self/smaps", errors="replace") as smaps:
        mappings = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:([^\n]*)", smaps.read(), re.MULTILINE | re.DOTALL)
    return any(int(start, 16) <= middle < int(end, 16) and "hg" in flags.split() for start, end, flags in mappings)
