"""Errors that reach the user as a message and an exit code."""

import difflib
import sys
from collections.abc import Iterable

# The name `tune` on PyPI is another project's.
DISTRIBUTION = "torch-cpu-tune"
UPGRADE = f"Install a later release of {DISTRIBUTION}."


class TuneError(Exception):
    """Nothing could be measured, or a check failed."""

    exit_code = 1


class InputError(TuneError):
    """The user asked for something that cannot be done as written."""

    exit_code = 2


def unknown(what: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a mistyped name, with the nearest valid choice."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    text = str(name).lower()
    nearest = difflib.get_close_matches(text, by_lower_case, n=1, cutoff=0.5)
    nearest = nearest or [choice for choice in by_lower_case if text and text in choice]
    message = f"unknown {what} {name!r}."
    if nearest:
        message += f" Did you mean {by_lower_case[nearest[0]]!r}?"
    if 0 < len(by_lower_case) <= 30:
        message += f"\nChoices: {', '.join(by_lower_case.values())}."
    return InputError(message)


def from_os_error(error: OSError) -> TuneError:
    where = f"{error.filename}: " if error.filename else ""
    return TuneError(f"{where}{error.strerror or error}.")


def require_linux() -> None:
    if sys.platform != "linux":
        raise TuneError(
            f"tune needs Linux, and this is {sys.platform}.\nRun it on the Linux server that you deploy to."
        )
