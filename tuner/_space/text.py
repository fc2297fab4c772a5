"""Reads a small text file."""

import re
from pathlib import Path

import webencodings

from tuner._core.errors import InputError

# Far above any space or env file, and small enough to parse at once.
_MAX_BYTES = 256 * 1024


def read_text(path: Path, most_bytes: int = _MAX_BYTES) -> str:
    """Stray bytes are kept as surrogates: they do no harm in a comment, and `is_text` finds them in a value."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            limit = f"{most_bytes >> 20} MB" if most_bytes >> 20 else f"{most_bytes >> 10} KB"
            raise InputError(f"it is larger than the limit of {limit}.")
        text, _ = webencodings.decode(data, "utf-8", errors="surrogateescape")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"it is not whole text ({error}). Save the file as UTF-8.") from error
    return re.sub(r"\r\n?", "\n", text)


def lines_of(path: Path, most_bytes: int) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    try:
        # Files that were joined with cat each bring their own byte-order mark.
        stripped = (line.strip(" \t\ufeff") for line in read_text(path, most_bytes).split("\n"))
        lines = {number: line for number, line in enumerate(stripped, 1) if line}
        for number, line in lines.items():
            if not is_text(line) or "\0" in line:
                raise InputError(f"line {number} is not UTF-8. Save the file as UTF-8.")
        if not lines:
            raise InputError("it is empty.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return lines


def is_text(value: str) -> bool:
    return not re.search("[\udc80-\udcff]", value)
