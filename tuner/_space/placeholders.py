"""`{name}` in a command's arguments. No shell is involved, so a value is always one piece of one argument."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence

from tuner._core.errors import InputError

_PLACEHOLDER = re.compile(r"(?<![$\{])\{([A-Za-z_]\w*)\}")
_WHOLE_ARGUMENT = re.compile(r"(-[\w-]+=)?\{[A-Za-z_]\w*\}")
_ESCAPED_ARGUMENT = re.compile(r"^(-[\w-]+=)?\{(\{[A-Za-z_]\w*\})\}$")


def placeholders_in(command: Sequence[str]) -> set[str]:
    return {name for argument in command for name in _PLACEHOLDER.findall(argument)}


def fill(command: Sequence[str], values: Mapping[str, str]) -> list[str]:
    return [
        _ESCAPED_ARGUMENT.sub(r"\1\2", argument)
        if _ESCAPED_ARGUMENT.match(argument)
        else _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), argument)
        for argument in command
    ]


def check_filled(command: Sequence[str], filled: Collection[str], settings: Collection[str], advice: str) -> None:
    """Other braces, as in JSON or an f-string, are the command's own."""
    for argument in command:
        for name in placeholders_in([argument]).difference(filled):
            near = difflib.get_close_matches(name, filled, n=1, cutoff=0.8)
            if name in settings or near or _WHOLE_ARGUMENT.fullmatch(argument):
                hint = f"Did you mean {{{near[0]}}}?" if near else advice
                raise InputError(
                    f"nothing fills {{{name}}} in the command. {hint}\n"
                    f"To pass it as it stands, as an argument of its own, write {{{{{name}}}}}."
                )
