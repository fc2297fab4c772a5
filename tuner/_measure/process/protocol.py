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
class Privacy(Message):
    """Keep the instances from changing the real files."""

    # Where they are likely to write.
    written: list[str]
    # Where they really may.
    shared: list[str]
    # See `files/kept.py`; and whether this launch adds to it.
    kept: str
    keeps_new_files: bool


@dataclass(frozen=True)
class Start(Message):
    processes: list[Process]
    folder: str
    privacy: Privacy | None


@dataclass(frozen=True)
class HasView(Message):
    """The instances run in a private view of the files."""


@dataclass(frozen=True)
class Unprotected(Message):
    """Going on could change a real file."""

    detail: str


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
