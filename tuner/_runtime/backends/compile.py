"""torch.compile with Inductor. For inference the weights are frozen into the graph."""

from __future__ import annotations

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tuner._runtime.backends.interface import Backend, Observed, Runner, Source
from tuner._runtime.base.folders import INDUCTOR_CACHE, chosen_inductor_folder
from tuner._runtime.base.linux import cpu_flags, masks_of

# As Inductor has it.
_MOST_COMPILERS = 32


def _use_own_cache() -> None:
    """Inductor builds for this CPU and can write the thread count into its code. Its own folder is under /tmp."""
    import torch
    from torch._inductor import codecache

    from tuner._runtime.backends.support import cache

    if base := _chosen_cache() or cache.folder("inductor"):
        os.environ[INDUCTOR_CACHE] = os.path.join(base, cache.key(cpu_flags(), torch.get_num_threads()))
        # No variable moves these. Where /tmp starts empty, as in a trial or a container, each start would build them.
        headers = os.path.join(base, f"headers-{cache.key(cpu_flags())}")
        vars(codecache).update(_HEADER_DIR=headers, _HEADER_LOCK_DIR=os.path.join(headers, "locks"))


@functools.cache
def _chosen_cache() -> str | None:
    """As it was before we set the variable."""
    return chosen_inductor_folder(os.environ)


def _free_compilers() -> None:
    """OpenMP's binding holds the main thread to one CPU, and so would every C++ compiler that it starts."""
    from torch._inductor import async_compile, config

    cpus = {cpu for mask in masks_of(os.listdir("/proc/self/task")) for cpu in mask}
    if cpus != os.sched_getaffinity(0) and "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        config.compile_threads = threads = min(_MOST_COMPILERS, len(cpus))
        pool = functools.cache(lambda: ThreadPoolExecutor(threads, "", os.sched_setaffinity, (0, cpus)))
        async_compile.AsyncCompile.pool = staticmethod(pool)  # type: ignore[method-assign,assignment]


def _load() -> None:
    # The import otherwise starts a pool of processes, which only GPUs need.
    os.environ.setdefault("TORCH_WARM_POOL", "0")
    import torch._inductor.compile_fx  # noqa: F401


def _prepare(source: Source) -> Runner:
    from torch._functorch import config as autograd_config
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache
    from torch.nn import Parameter

    from tuner._runtime.backends.support.dynamo import MISS, Compiled, marked_free
    from tuner._runtime.backends.support.layers import in_dtype, use_channels_last
    from tuner._runtime.backends.support.process import undisturbed
    from tuner._runtime.backends.support.release import release_with

    if source.live:
        # A backward pass would otherwise use up what a second one needs. It is read again when that pass is compiled.
        autograd_config.donated_buffer = False
    _use_own_cache()
    _free_compilers()
    if source.live:
        use_channels_last(source.piece)
    piece = in_dtype(source.piece, source.dtype)
    # With fallback_random, dropout draws the numbers that it would have drawn.
    options: dict[str, Any] = {"freezing": not source.live, "fallback_random": True}
    if "avx2" in cpu_flags():
        # Inductor would test the compiler for each vector width at every start, in processes that import torch.
        options["cpp.vec_isa_ok"] = True
    compiled = Compiled(options=options)

    def compile_for(tensors: tuple[Any, ...]) -> Any:
        free = [(x, dim) for x, shape in zip(tensors, source.shapes) for dim, size in enumerate(shape) if size < 0]
        # Dynamo reads `freezing` from the global configuration.
        with undisturbed(), config.patch(freezing=not source.live), marked_free(free):
            earlier = set(PyCodeCache.modules)
            outputs = compiled.compile_and_run(piece, tensors, {})
            for module in set(PyCodeCache.modules) - earlier:
                release_with(compiled, [value for name, value in vars(module).items() if "frozen_param" in name])
        return outputs

    def run(*tensors: Any) -> Any:
        if not source.live:
            # Inductor would freeze an input that is a Parameter, or that has been marked as static.
            tensors = tuple(each.detach() if type(each) is Parameter or vars(each) else each for each in tensors)
        outputs = compiled.run(piece, tensors, {})
        return compile_for(tensors) if outputs is MISS else outputs

    release_with(compiled, [*piece.parameters(), *piece.buffers()])
    return run


def _has_built() -> bool:
    from torch._dynamo.utils import counters

    return bool(counters["inductor"]["fxgraph_cache_miss"])


def _ran_inductor(observed: Observed) -> bool:
    """The model's own graph is a compiled region too, and Inductor's lies within it."""
    return any(operator.compiled_regions > 1 for operator in observed.operators)


BACKEND = Backend(
    "compile",
    _prepare,
    _ran_inductor,
    _load,
    trains=True,
    has_built=_has_built,
    compiles=True,
    chooses_memory_format=True,
)
