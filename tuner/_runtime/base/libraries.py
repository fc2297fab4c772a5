"""Tells installed libraries from the user's own code."""

from __future__ import annotations

import functools
import os
import sysconfig
from importlib import metadata
from pathlib import Path

OWN_FOLDER = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def installed_name(file: str) -> str | None:
    """The file's path from its package on, if an installer put it there, in whichever folder."""
    _, is_in_site, inside = file.rpartition("-packages/")
    if is_in_site:
        return inside
    path = Path(file)
    for folder in path.parents if path.is_absolute() else ():
        if (name := str(path.relative_to(folder))) in _installed_in(folder):
            return name
    return None


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not installed_name(file)


def is_the_users(file: str) -> bool:
    return not (file.startswith((OWN_FOLDER, _STANDARD_LIBRARY, "<")) or installed_name(file))


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """`pip --target` may put libraries beside the user's own files, so only the installer's records tell."""
    records = (each.read_text("RECORD") or "" for each in metadata.distributions(path=[str(folder)]))
    return frozenset(line.partition(",")[0] for record in records for line in record.splitlines())
