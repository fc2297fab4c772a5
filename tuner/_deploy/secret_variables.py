"""Puts variables in the place of a command's masked secrets, for a platform or a shell to fill."""

import re
import shlex
from collections.abc import Callable, Sequence

from tuner._core.harmless import suggests_a_secret
from tuner._core.secrets import secrets_by_word

# A word's pieces: its text, and between two pieces of text the name of a variable.
Pieces = list[str]


def _variable_for(option: str) -> str:
    """A shell has its own PWD, PATH and USER, which must never stand in for a value that was not given."""
    name = re.sub(r"\W+", "_", option, flags=re.ASCII).strip("_").upper() or "ARGUMENT"
    return name if suggests_a_secret(option) and name not in ("PWD", "P") else f"{name}_VALUE"


def _in_pieces(command: Sequence[str]) -> list[Pieces]:
    taken: list[str] = []
    words = []
    for word, secrets in zip(command, secrets_by_word(command), strict=True):
        pieces, at = [], 0
        for secret in secrets:
            name = _variable_for(secret.name)
            taken.append(name)
            pieces += [word[at : secret.start], name if taken.count(name) == 1 else f"{name}_{taken.count(name)}"]
            at = secret.end
        words.append([*pieces, word[at:]])
    return words


def variables_in(command: Sequence[str]) -> list[str]:
    return [name for pieces in _in_pieces(command) for name in pieces[1::2]]


def written(command: Sequence[str], text: Callable[[str], str], variable: str) -> list[str]:
    """Each word, with its text escaped by `text`, and each secret as `variable` with its name for {}."""
    return [
        "".join(variable.format(piece) if index % 2 else text(piece) for index, piece in enumerate(pieces))
        for pieces in _in_pieces(command)
    ]


def for_a_shell(command: Sequence[str]) -> str:
    """It stops with the variable's name if that is not set."""
    words = written(command, lambda text: text and shlex.quote(text), '"${{{}:?}}"')
    return " ".join(word or "''" for word in words)
