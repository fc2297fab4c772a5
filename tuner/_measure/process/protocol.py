"""The messages between the controller and the supervisor of a launch."""

from dataclasses import dataclass

from tuner._core.messages import Message


@dataclass(frozen=True)
class Process(Message):
    argv: list[str]
    env: dict[str, str]
    cpus: list[int]
    numa_node: int | None
    # An inherited descriptor, for both stdout and stderr.
    output: int


@dataclass(frozen=True)
class Start(Message):
    processes: list[Process]
    folder: str


@dataclass(frozen=True)
class CannotStart(Message):
    detail: str


@dataclass(frozen=True)
class MemoryUnbound(Message):
    """Binding memory to a node was denied."""


@dataclass(frozen=True)
class Exit(Message):
    instance: int
    code: int
    seconds: float
    peak_memory: int
