"""The study's masked command. It lies beside the env file, so that the files which travel need no copy of it."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter

from tuner._results.result import Result
from tuner._storage.files import study_folder, write_atomically

_NAME = "command.json"
_CONTENT = TypeAdapter(tuple[str, tuple[str, ...]])


def write_command(result: Result) -> None:
    if command := result.job.for_storing().command:
        write_atomically(study_folder(result.filed_as) / _NAME, json.dumps([result.filed_as, command]), private=True)


def read_command(filed_as: str, folders: Iterable[Path]) -> tuple[str, ...]:
    """From the first of the folders that is this study's. It is empty if none is."""
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            owner, command = _CONTENT.validate_python(json.loads((folder / _NAME).read_bytes()))
            if owner == filed_as:
                return command
    return ()
