"""Where tune keeps what it can make again."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
# Names the folder of the converted models that came with an export.
CONVERTED_MODELS = "TUNE_CONVERTED_MODELS"
# The file in which a converted model's folder keeps the checksum of its others.
CHECKSUM = "checksum"


def cache_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tune")


def converted_folder() -> str:
    return os.path.join(cache_folder(), "models")


def chosen_inductor_folder(variables: Mapping[str, str]) -> str | None:
    """Our part of the cache that the user named. Importing Inductor sets the variable too, which is no choice."""
    chosen = variables.get(INDUCTOR_CACHE, "")
    is_default = not chosen or os.path.basename(chosen).startswith("torchinductor_")
    return None if is_default else os.path.join(chosen, "tune")


def checksum_of(folder: Path, *, but: str) -> str:
    """Of the names and the contents of its files."""
    total = 0
    for path in sorted(path for path in folder.iterdir() if path.name != but):
        total = zlib.crc32(path.name.encode(), total)
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                total = zlib.crc32(block, total)
    return f"{total:08x}"


def is_whole(entry: Path) -> bool:
    """A disk can lose what it had not written when the power went."""
    with contextlib.suppress(OSError, ValueError):
        return (entry / CHECKSUM).read_text() == checksum_of(entry, but=CHECKSUM)
    return False
