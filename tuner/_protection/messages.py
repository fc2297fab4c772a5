"""What the controller asks of a launch's protection, and what it hears back."""

from dataclasses import dataclass

from tuner._protection.kept import Keeps
from tuner._runtime.base.messages import Message


@dataclass(frozen=True)
class Privacy(Message):
    """Keep the instances from changing the real files."""

    # Where they are likely to write.
    written: list[str]
    # Where they really may.
    shared: list[str]
    # See `kept.py`; and what this launch adds to it. A view is built beside that folder.
    kept: str
    keeps: Keeps
    has_view: bool
    can_hold_calls: bool
    # How many launches may be alive at one time. Each needs room for its copies, and only a lone one makes real files.
    most_at_once: int


@dataclass(frozen=True)
class Rules(Message):
    privacy: Privacy | None
    # The folders of tune's sockets, which are all that the instances may reach besides their own. None allows anything.
    reachable: list[str] | None


@dataclass(frozen=True)
class Abilities(Message):
    """Why this system allows no private view and no held calls, where it does not."""

    no_view: str | None
    way_to_view: str
    no_holding: str | None
    way_to_holding: str
    # The folders that a view cannot cover, each with a name for its mount.
    uncovered: dict[str, str]


@dataclass(frozen=True)
class Refused(Message):
    """An address that an instance was kept from, or a file that it was kept from changing."""

    what: str
    is_file: bool
    is_retried: bool = False


@dataclass(frozen=True)
class MustBeAlone(Message):
    """An instance was kept from making a real file, since another launch may be alive and would meet it."""

    path: str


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
