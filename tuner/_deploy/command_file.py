"""The study's masked command. It lies beside the env file, so that the files which travel need no copy of it."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter

from tuner._results.result import Result
from tuner._storage.files import write_atomically

_NAME = "command.json"
_CONTENT = TypeAdapter(tuple[str, tuple[str, ...]])


def write_command(result: Result, folder: Path) -> None:
    if command := result.job.for_storing().command:
        write_atomically(folder / _NAME, json.dumps([result.study, command]), private=True)


def read_command(study: str, folders: Iterable[Path]) -> tuple[str, ...]:
    """From the first of the folders that is this study's. It is empty if none is."""
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            owner, command = _CONTENT.validate_python(json.loads((folder / _NAME).read_bytes()))
            if owner == study:
                return command
    return ()
