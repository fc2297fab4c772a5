"""What is measured, and for which objective."""

import shlex
from dataclasses import dataclass, field
from typing import Literal

Mode = Literal["workload", "steps", "metric", "wall"]
Objective = Literal["throughput", "p50", "p99"]


@dataclass(frozen=True)
class Job:
    mode: Mode
    python: str
    folder: str
    target: str | None = None
    # A built-in's module or "factory"; its model or function; and a factory's file with its text.
    kind: str = ""
    name: str = ""
    file: str | None = None
    source: str | None = None
    data: str | None = None
    command: tuple[str, ...] = ()
    metric: str | None = None
    maximize: bool = False
    decimal_mark: str | None = None
    objective: Objective = "throughput"
    tolerance: float | None = None
    data_parallel: bool = False
    one_at_a_time: bool = False
    trial_timeout: float | None = None
    # The user's tuning variables, and those that the space lists: the baseline has them on every host.
    inherited: dict[str, str] = field(default_factory=dict)

    @property
    def has_steps(self) -> bool:
        return self.mode in ("workload", "steps")

    @property
    def unit(self) -> str:
        if self.has_steps:
            return "ms per sample" if self.objective == "throughput" else f"ms {self.objective} latency"
        return "s wall time" if self.mode == "wall" else "metric"

    def in_unit(self, cost: float) -> float:
        return cost * 1000 if self.has_steps else 1 / cost if self.maximize else cost

    def describe(self) -> str:
        if self.command:
            how = {"steps": "steps", "wall": "wall time", "metric": f"metric {self.metric}"}[self.mode]
            return f"{shlex.join(self.command)} ({how}{', maximised' if self.maximize else ''})"
        name = f"{self.file}:{self.name}" if self.file else f"hf:{self.name}" if self.kind == "hf" else self.name
        return (
            f"{name} {'training' if self.target == 'train' else 'inference'}{f' on {self.data}' if self.data else ''}"
        )
