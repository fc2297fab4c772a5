"""The part of a machine that this process may use."""

import math
from dataclasses import dataclass
from functools import cached_property

from tuner._host.isa import LATER_LEVELS, levels_of
from tuner._runtime.base.cores import Core


@dataclass(frozen=True)
class Hardware:
    model: str
    cores: tuple[Core, ...]
    flags: tuple[str, ...]
    nodes: tuple[int, ...]
    nodes_with_memory: tuple[int, ...]
    cpu_quota: float | None
    memory: int | None
    can_bind_memory: bool = True
    huge_pages: str = ""

    @cached_property
    def cpus(self) -> tuple[int, ...]:
        return tuple(sorted(cpu for core in self.cores for cpu in core.cpus))

    @cached_property
    def sockets(self) -> int:
        return len({core.socket for core in self.cores})

    @property
    def numa_nodes(self) -> dict[int, list[int]]:
        return {node: sorted(cpu for c in self.cores if c.node == node for cpu in c.cpus) for node in self.nodes}

    @property
    def budget(self) -> int:
        """How many CPUs can be kept busy without throttling."""
        return len(self.cpus) if self.cpu_quota is None else max(1, min(len(self.cpus), math.floor(self.cpu_quota)))

    @property
    def is_shared(self) -> bool:
        """Under a quota without a mask, the visible CPUs are every container's, and none of them is ours."""
        return self.budget < len(self.cpus)

    @property
    def has_smt(self) -> bool:
        return any(len(core.cpus) > 1 for core in self.cores)

    @property
    def is_hybrid(self) -> bool:
        return len({core.efficiency for core in self.cores}) > 1

    @property
    def isa_levels(self) -> tuple[str, ...]:
        return levels_of(self.flags)

    def identity(self) -> dict[str, str]:
        """What must agree for results to carry over. CPU ids are left out: a batch job gets others each time."""
        levels = [level for level in self.isa_levels if level not in LATER_LEVELS]
        return {
            "CPU model": self.model,
            "sockets": str(self.sockets),
            "physical cores": str(len(self.cores)),
            "CPUs": str(len(self.cpus)),
            "NUMA nodes": str(len({core.node for core in self.cores})),
            "ISA": levels[-1] if levels else "unknown",
            "CPU quota": "none" if self.cpu_quota is None else f"{self.cpu_quota:g}",
        }

    def describe(self) -> str:
        facts = self.identity()
        counts = {"socket": facts["sockets"], "core": facts["physical cores"], "CPU": facts["CPUs"]}
        parts = [self.model, *(f"{n} {noun}{'' if n == '1' else 's'}" for noun, n in counts.items()), facts["ISA"]]
        if self.cpu_quota is not None:
            parts.append(f"quota {self.cpu_quota:g}")
        return ", ".join(parts)
