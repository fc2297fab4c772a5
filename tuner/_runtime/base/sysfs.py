"""Reads sysfs and procfs, live or from a recorded copy."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path


def read(path: Path) -> str:
    """The file's text, or "" where the kernel does not offer it."""
    try:
        return path.read_text(errors="replace").strip("\0 \n")
    except OSError:
        return ""


def read_int(path: Path) -> int | None:
    text = read(path)
    return int(text) if re.fullmatch(r"-?\d+", text) else None


def read_field(path: Path, name: str) -> str:
    """The value of the first `name: value` line."""
    found = re.search(rf"\b{re.escape(name)}[ \t]*:[ \t]*(.*)", read(path))
    return found[1].strip() if found else ""


def read_kilobytes(path: Path, name: str) -> int | None:
    """A `name: 123 kB` line, in bytes."""
    text = read_field(path, name)
    return int(text.split()[0]) * 1024 if text else None


def numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """Entries such as cpu0, cpu1, by number."""
    entries = {path.name.removeprefix(prefix): path for path in folder.glob(f"{prefix}[0-9]*")}
    return dict(sorted((int(number), path) for number, path in entries.items() if number.isdigit()))


def parse_list(text: str) -> set[int]:
    ids: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        ids.update(range(int(first), int(last or first) + 1))
    return ids


def read_ids(list_file: Path, mask_file: Path) -> set[int]:
    """Old kernels offer only the hexadecimal mask."""
    if text := read(list_file):
        return parse_list(text)
    mask = int(re.sub("[^0-9a-f]", "", read(mask_file)) or "0", 16)
    return {bit for bit in range(mask.bit_length()) if mask >> bit & 1}


def format_list(ids: Iterable[int]) -> str:
    runs = ([value for _, value in run] for _, run in groupby(enumerate(sorted(ids)), lambda at: at[1] - at[0]))
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
