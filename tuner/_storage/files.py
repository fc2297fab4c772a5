"""Where a study's files go, and how they are written."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from tuner._core.errors import InputError, TuneError

STUDIES = Path("studies")
# The dashboard's copies of logs and env files.
ARTIFACTS = STUDIES / ".artifacts"


def study_folder(name: str) -> Path:
    plain = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:60]
    # Names that differ only in what a path cannot hold must not share a folder.
    return STUDIES / (
        plain if plain == name else f"{plain}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:6]}".lstrip("-")
    )


def keep_to_owner(path: Path) -> None:
    """Another user's file stays as it is, and so does one on a file system without modes."""
    with contextlib.suppress(OSError):
        path.chmod(path.stat().st_mode & 0o700)


def refuse_database_as_name(name: str) -> None:
    if name.endswith((".db", ".sqlite3")) or "://" in name:
        raise InputError(
            "--study takes the name of a study. A database goes in --storage, as sqlite:///studies/tune.db."
        )


def write_atomically(path: Path, content: str | bytes, *, executable: bool = False, private: bool = False) -> None:
    """A crash or a full disk leaves the old file as it was. A `private` file is for its owner alone."""
    data = content if isinstance(content, bytes) else content.encode(errors="surrogateescape")
    if path.exists() and not path.is_file() and not path.is_dir():
        path.write_bytes(data)  # A pipe or a device must not be replaced.
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    mode = (0o777 if executable else 0o666) & (0o700 if private else 0o777)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise TuneError(f"{path} cannot be written: {error.strerror}.") from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()
