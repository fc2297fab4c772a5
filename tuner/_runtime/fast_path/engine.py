"""What a guard asks of a way to make a module's calls faster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch.nn import Module

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import Call

Work = TypeVar("Work")


class Unprepared(Exception):
    """The engine must prepare for this call first. Nothing has happened."""


class Declined(Exception):
    """The original must make this one call. A message, if there is one, is for the user. Nothing has happened."""


class NeedsFixedSizes(Refusal):
    """The same call may have a graph if none of its sizes is left free."""


class Audited(Exception):
    """The original must make this call, as the reference for answers that are ready. Nothing has happened."""

    def finish(self, new_tensors: Sequence[Any], fast_seconds: float, original_seconds: float) -> None:
        """Is given the tensors that the original made. Raises `WrongAnswer` or `Slower`."""
        raise NotImplementedError


class Engine(ABC, Generic[Work]):
    """Any exception but these three is a reason to give up the form of call that met it."""

    # It stands in for a quicker way that failed, and may prepare again and again. So its time for that is limited.
    is_fallback = False

    @abstractmethod
    def take(self, call: Call) -> Work | None:
        """The call as the other methods want it, or None if it is not of this engine's kind."""

    @abstractmethod
    def form_of(self, work: Work) -> Hashable:
        """Calls of one form are given up together."""

    @abstractmethod
    def prepare(self, work: Work) -> None:
        """Makes ready for the call, if that is still to be done, and checks the result. It may raise `Converting`."""

    @abstractmethod
    def run(self, work: Work) -> Any:
        """The call's outputs. It holds them against its reference whenever its audit asks for that."""

    @abstractmethod
    def drop(self, form: Hashable) -> None:
        """Frees what it holds for a form that is given up."""

    def after_fork(self) -> None:
        """Lets go of whatever needs the parent's threads."""

    def parts(self) -> list[tuple[Module, Engine[Any]]]:
        """The submodules, at any depth, that may take the fast path where the whole cannot, each with an engine."""
        return []
