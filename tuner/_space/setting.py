"""What defines a setting. The settings themselves are in `catalog/`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuner._host.machine import Hardware
from tuner._host.software import Software
from tuner._space.proof import Proof
from tuner._space.values import Parser, Settings, Value, render
from tuner._worker.facts import ModelSurvey


@dataclass(frozen=True)
class Context:
    """The host and the work that a space is narrowed to."""

    hardware: Hardware
    software: Software
    # Set for a user's command, whose model we do not build.
    command: tuple[str, ...] = ()
    training: bool = False
    several_instances: bool = True
    has_images: bool = True
    has_loader: bool = False
    shapes_vary: bool = True
    hooked: bool = False
    batch_size: int | None = None
    takes_batch_size: bool = True
    serves: bool = False
    generates: bool = False
    # Whether best.env must keep the answers, as for the user's own code and for text, unless a tolerance was given.
    keeps_answers: bool = False


def _none(*_: object) -> None:
    return None


@dataclass(frozen=True)
class Setting:
    name: str
    help: str
    parse: Parser
    default: Value = None
    # The effect of a value other than the default: one variable, or anything `env` and `preload` return.
    variable: str | None = None
    env: Callable[[Value], dict[str, str] | None] = _none
    preload: Callable[[Value], str | None] = _none
    # What "auto" stands for in a space file.
    auto: Callable[[Context], Sequence[Value]] | None = None
    # Why a value cannot work here; and why it is not worth trying, unless the user insists.
    obstacle: Callable[[Value, Context], str | None] = _none
    futile: Callable[[Value, Context], str | None] = _none
    # Why, now that the baseline's model has been looked at, a value is not worth a trial.
    pointless: Callable[[Value, ModelSurvey], str | None] = _none
    # A value that means here what the default does, so that the search need not launch both.
    implied: Callable[[Context], Value] = _none
    # Why the setting has no effect beside the others; and why it cannot run with them.
    moot: Callable[[Settings], str | None] = _none
    conflict: Callable[[Settings], str | None] = _none
    # What the process ran with instead, if that is not the value asked for.
    check: Callable[[Value, Proof], object] = _none
    # The first trials are spread over the major settings, where the large gains are.
    major: bool = False
    needs: str | None = None
    # In an unedited program, the start-up hook applies it.
    by_hook: bool = False
    # Why nothing applies it here any more. Stored studies, space files and env files may still name it.
    retired: Callable[[Context], str | None] = _none

    def variables(self, value: Value) -> dict[str, str]:
        if value == self.default:
            return {}
        return self.env(value) or ({self.variable: render(value)} if self.variable else {})


def differs(seen: object, asked: object) -> object:
    return None if seen == asked else seen


def when(condition: object, reason: str) -> str | None:
    return reason if condition else None
