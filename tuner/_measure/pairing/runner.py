"""What each kind of work supplies to the loop: runners that take turns, and the figures that their turns give."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from tuner._core.failures import Failed
from tuner._measure.interface import Measurement, Request, Watch
from tuner._measure.pairing.stopping_rule import Round
from tuner._space.plan import LaunchPlan


class CannotTakeTurns(Exception):
    """The work has turned out to be of a kind that cannot be held between two steps."""


class Runner(ABC):
    """The processes of one plan. They use the CPUs only while one of these methods runs, and any may raise `Failed`."""

    def load(self) -> None:
        """Waits until they are about to need all the CPUs. Several runners get this far at once."""

    def warm(self) -> None:
        """Prepares the model, and runs until its speed has settled."""

    @abstractmethod
    def turn(self, pace: Any) -> Iterator[None]:
        """Takes one turn, as `Work.pace` has set it. Wherever it yields, the other runners get as far in theirs."""

    def prove(self, request: Request) -> None:
        """Holds what the processes ran with against the plan."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    @abstractmethod
    def cost(self) -> float:
        """By its own turns alone."""

    @property
    def memory(self) -> int | None:
        return None

    def allow_memory(self, room: float) -> None:
        """Has it fail before it takes more than this."""

    def renew(self, requests: Sequence[Request]) -> None:
        """Makes one that was kept ready to be the reference of another measurement."""

    @property
    def can_be_kept(self) -> bool:
        return False


R = TypeVar("R", bound=Runner)


@dataclass(frozen=True)
class Role(Generic[R]):
    """What a runner is opened for."""

    plan: LaunchPlan
    # Of all the trials that share the reference.
    requests: Sequence[Request]
    is_reference: bool
    takes_turns: bool
    # The other side, if it has already run on its own.
    after: R | None = None


class Work(ABC, Generic[R]):
    """One kind of work, as the loop sees it."""

    # Whether several trials can take their turns beside one reference.
    has_groups: ClassVar[bool] = False
    # Whether a trial needs its reference only for the time, and not for the answers.
    checks_its_own_answers: ClassVar[bool] = False

    def watch(self, request: Request) -> Watch:
        """Watches one run of the baseline, where that can tell anything."""
        return Watch()

    def held(self, request: Request) -> Any:
        """That run, while it holds a sample of its calls. Any other request ends it."""
        return None

    def begin(self, request: Request) -> None:
        """Runs whatever must be known of the baseline before this request."""

    def takes_turns(self, request: Request) -> bool:
        """Whether both sides may be alive at once."""
        return False

    def may_join_a_group(self, request: Request) -> bool:
        return self.has_groups

    @property
    def has_run(self) -> bool:
        """Until then, the reference starts on its own: it may have to download something."""
        return True

    def mends(self, failed: Failed) -> bool:
        """Whether it has changed something, so that a measurement which failed is worth another try."""
        return False

    @abstractmethod
    def open(self, role: Role[R]) -> R: ...

    def pace(self, runners: Sequence[R], request: Request) -> Any:
        """What every runner's next turn is to be."""
        return None

    def round(self, trial: R, reference: R | None, pace: Any) -> Round:
        """What their latest turns have shown."""
        return Round(is_last=True)

    @abstractmethod
    def measurement(self, trial: R, reference: R, request: Request, /) -> Measurement:
        """Of two runners that have given their proof, and may be closed. It raises `Failed` for wrong answers."""

    def close(self) -> None:
        pass
