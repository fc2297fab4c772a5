"""The messages between the controller and the supervisor of a launch."""

from dataclasses import dataclass

from tuner._core.messages import Message
from tuner._measure.protection.kept import Keeps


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
    # See `protection/kept.py`; and what this launch adds to it. A view is built beside that folder.
    kept: str
    keeps: Keeps
    has_view: bool
    can_hold_calls: bool
    # How many launches may need room for their own copy of a file at one time.
    most_at_once: int


@dataclass(frozen=True)
class Rules(Message):
    privacy: Privacy | None
    # The folders of tune's sockets, which are all that the instances may reach besides their own. None allows anything.
    reachable: list[str] | None


@dataclass(frozen=True)
class Start(Message):
    processes: list[Process]
    folder: str
    rules: Rules


@dataclass(frozen=True)
class Abilities(Message):
    """Why this system allows no private view and no held calls, where it does not."""

    no_view: str | None
    way_to_view: str
    no_holding: str | None


@dataclass(frozen=True)
class Unprotected(Message):
    """The rules could not be applied, so nothing was started."""

    detail: str


@dataclass(frozen=True)
class Refused(Message):
    """An address that an instance was kept from, or a file that it was kept from changing."""

    what: str
    is_file: bool
    is_retried: bool = False


@dataclass(frozen=True)
class Copied(Message):
    """A large file is about to be copied into the view."""

    path: str
    size: int


@dataclass(frozen=True)
class NoRoom(Message):
    """A file was not copied into the view, since that could fill the disk."""

    path: str
    size: int
    free: int


@dataclass(frozen=True)
class Left(Message):
    """The first of the files and folders that the instances made and that were not removed."""

    paths: list[str]
    count: int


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
