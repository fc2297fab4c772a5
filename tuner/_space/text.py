"""Reads small text files as editors on any system save them."""

import codecs
import re
from pathlib import Path

from tuner._core.errors import InputError

_MAX_BYTES = 256 * 1024


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from error
    if len(data) > _MAX_BYTES:
        raise InputError(f"it is larger than the limit of {_MAX_BYTES // 1024} KB.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        # Another encoding does no harm in a comment. In a value it would be a guess.
        text = data.decode(errors="replace")
        for number, line in enumerate(text.splitlines(), 1):
            if "\ufffd" in line and not re.match("[^\"'\ufffd]*#", re.sub('"[^"\ufffd]*"', "", line)):
                raise InputError(f"line {number} is not UTF-8. Save the file as UTF-8.") from error
    return re.sub(r"\r\n?", "\n", text)
