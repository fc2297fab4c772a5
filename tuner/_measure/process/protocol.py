"""The messages between the controller and the supervisor of a launch."""

from dataclasses import dataclass

from tuner._protection.messages import Rules
from tuner._runtime.base.messages import Message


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
    rules: Rules


@dataclass(frozen=True)
class Unprotected(Message):
    """The rules could not be applied, so nothing was started."""

    detail: str


@dataclass(frozen=True)
class CannotStart(Message):
    detail: str


@dataclass(frozen=True)
class MemoryUnbound(Message):
    """Binding memory to a node was denied."""


@dataclass(frozen=True)
class Started(Message):
    at: float


@dataclass(frozen=True)
class Exit(Message):
    instance: int
    code: int
    seconds: float
    peak_memory: int
