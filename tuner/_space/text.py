"""Reads a small text file."""

import re
from pathlib import Path

import webencodings

from tuner._core.errors import InputError

# Far above any space or env file, and small enough to parse at once.
_MAX_BYTES = 256 * 1024


def read_text(path: Path) -> str:
    """Stray bytes are kept as surrogates: they do no harm in a comment, and `is_text` finds them in a value."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"it is larger than the limit of {_MAX_BYTES // 1024} KB.")
        text, _ = webencodings.decode(data, "utf-8", errors="surrogateescape")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"it is not whole text ({error}). Save the file as UTF-8.") from error
    return re.sub(r"\r\n?", "\n", text)


def is_text(value: str) -> bool:
    return not re.search("[\udc80-\udcff]", value)
