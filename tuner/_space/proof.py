"""What one trial process reported about itself."""

import os
from dataclasses import dataclass

from tuner._host.isa import level_in
from tuner._host.libraries import kind_of
from tuner._runtime.base.sysfs import format_list
from tuner._worker.facts import Evidence

OWN_THREADS = "the program's own threads"


@dataclass(frozen=True)
class Proof(Evidence):
    """Reads a process's evidence in the terms of the settings."""

    @property
    def isa(self) -> str | None:
        return level_in(self.isa_prose or "")

    @property
    def openmp(self) -> str:
        name = os.path.basename(self.openmp_library or "none")
        return "intel" if kind_of(name) == "iomp" else "gnu" if name.startswith("libgomp") else name

    @property
    def allocator(self) -> str:
        return kind_of(self.malloc_library or "") or ("glibc_tuned" if self.maps_large_blocks is False else "system")

    @property
    def cpus(self) -> set[int]:
        return {cpu for mask in self.thread_masks for cpu in mask}

    @property
    def dtype(self) -> str | None:
        return self.fast_path.dtype if self.fast_path else "fp32" if self.work.builds_model else None

    @property
    def backend(self) -> str | None:
        return self.fast_path.backend if self.fast_path else "eager" if self.work.builds_model else None

    @property
    def compute_threads(self) -> int:
        return (self.fast_path and self.fast_path.threads) or self.threads

    def summary(self) -> dict[str, str]:
        """The evidence that is kept. The environment is not: it may hold secrets."""
        fast = self.fast_path
        facts = {
            "threads": self.compute_threads,
            OWN_THREADS: ", ".join(self.work.overrides) or None,
            "thread masks": " ".join(sorted({format_list(mask) for mask in self.thread_masks})),
            "memory": f"node {format_list(self.memory_nodes)}" if self.memory_nodes else "unbound",
            "openmp": self.openmp,
            "allocator": self.allocator,
            "isa": self.isa,
            "dtype": self.dtype,
            "backend": self.backend,
            "time on the fast path": f"{fast.share:.0%}" if fast and fast.share is not None else None,
            "layers in int8": f"{fast.int8_share:.0%}" if fast and fast.int8_share else None,
            "optimizer": "fused" if fast and fast.fused_optimizer else None,
            "padding": "skipped" if fast and fast.skip_padding else None,
            "streams": fast.streams if fast and fast.streams > 1 else None,
            "denormals": "flushed" if fast and fast.flush_denormal else None,
            "error against fp32": None if self.work.accuracy_error is None else f"{self.work.accuracy_error:.2%}",
        }
        return {name: str(value) for name, value in facts.items() if value is not None}
