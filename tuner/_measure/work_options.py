"""The options that say what to measure, shared by studies, comparisons and sweeps."""

from dataclasses import dataclass, field
from pathlib import Path

from tuner._core.errors import InputError
from tuner._space.spec import Assignment


@dataclass(frozen=True)
class WorkOptions:
    """Each field is the command line's option of that name."""

    command: tuple[str, ...] = ()
    target: str | None = None
    workload: str | None = None
    data: Path | None = None
    steps: bool = False
    metric: str | None = None
    maximize: bool = False
    decimal_mark: str | None = None
    objective: str = "throughput"
    tolerance: float | None = None
    data_parallel: bool = False
    one_at_a_time: bool = False
    in_place: bool = False
    allow_network: bool = False
    count_by: str | None = None
    samples_per_step: str | None = None
    space: Path | None = None
    assignments: tuple[Assignment, ...] = ()
    python: str | None = None
    trial_timeout: float | None = None
    wait: bool = False
    serve: str | None = None
    requests: Path | None = None
    header: tuple[str, ...] = field(default=(), repr=False)
    prompts: Path | None = None
    prompt_tokens: int | None = None
    new_tokens: int | None = None

    def refuse(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if getattr(self, name):
                raise InputError(f"--{name.replace('_', '-')} {reason}.")
