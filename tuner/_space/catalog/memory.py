"""The allocator and huge pages."""

import re

from tuner._host.libraries import LIBRARIES
from tuner._space.catalog.model import backend_in, outside_torch
from tuner._space.setting import Context, Setting, differs, when
from tuner._space.values import Value, one_of, switch

_ALLOCATOR_VARIABLES: dict[Value, dict[str, str]] = {
    # Large tensors are otherwise mapped, faulted in and unmapped at every step.
    "glibc_tuned": {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={64 << 30}"},
    "jemalloc": {"MALLOC_CONF": "oversize_threshold:1,background_thread:true,metadata_thp:auto"},
}
BUILT_IN_MALLOC = "on Arm, torch 2.10 and later keep tensors in a mimalloc of their own"


def _bypassed(context: Context) -> str | None:
    version = tuple(map(int, re.findall(r"\d+", context.software.versions.get("torch", ""))[:2]))
    runs_torch = context.hooked or not context.command
    return when(runs_torch and "asimd" in context.hardware.flags and version >= (2, 10), BUILT_IN_MALLOC)


SETTINGS = (
    Setting(
        "allocator",
        "The memory allocator; glibc_tuned keeps freed memory, and the last three are preloaded",
        one_of("system", "glibc_tuned", "jemalloc", "tcmalloc", "mimalloc", glibc="system"),
        default="system",
        env=_ALLOCATOR_VARIABLES.get,
        preload=lambda value: str(value) if value in LIBRARIES else None,
        obstacle=lambda value, context: (
            f"it is not installed ({LIBRARIES[str(value)].install})"
            if value in LIBRARIES and value not in context.software.libraries
            else _bypassed(context)
        ),
        conflict=lambda settings: when(
            settings["allocator"] in LIBRARIES and backend_in(settings).needs_system_malloc,
            f"{backend_in(settings).name} aborts beside a preloaded allocator",
        ),
        check=lambda value, proof: differs(proof.allocator, value),
        major=True,
    ),
    Setting(
        "huge_pages",
        "Have torch ask for transparent huge pages for large tensors",
        switch,
        default=False,
        variable="THP_MEM_ALLOC_ENABLE",
        env=lambda value: {"THP_MEM_ALLOC_ENABLE": "1"},
        obstacle=lambda value, context: (
            when(
                context.hardware.huge_pages not in ("always", "madvise"),
                "transparent huge pages are off in this kernel",
            )
            or _bypassed(context)
        ),
        moot=outside_torch,
        check=lambda value, proof: when(not proof.huge_pages, "ordinary pages"),
    ),
)
