"""Lets one controller at a time run a study. Each lock ends with its holder, however that dies."""

import contextlib
import fcntl
import os
import zlib
from pathlib import Path

from sqlalchemy import Connection, Engine, text
from sqlalchemy.exc import SQLAlchemyError

from tuner._core.errors import TuneError
from tuner._core.locks import try_lock

# PostgreSQL's advisory locks have two numbers. The first keeps ours apart from other programs'.
_OUR_LOCKS = int.from_bytes(b"tune")


class StudyLock:
    """It holds the study's folder, and the study in its storage, which another folder or host may reach too."""

    def __init__(self, engine: Engine, name: str, folder: Path) -> None:
        self._engine, self._name, self._folder = engine, name, folder
        self._number = zlib.crc32(os.fsencode(name)) >> 1
        self._files = contextlib.ExitStack()
        self._connection: Connection | None = None

    def acquire(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        in_folder = self._open(self._folder / ".lock")
        # Some network file systems have no locks.
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(in_folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._refusal() from None
        if self._engine.dialect.name == "sqlite":
            database = Path(str(self._engine.url.database)).resolve()
            with contextlib.suppress(OSError):
                if not try_lock(self._open(database.with_name(f".{database.name}.lock")), self._number, 1):
                    raise self._refusal()

    def renew(self) -> None:
        """A server that restarts forgets its locks, so this comes before each use of the storage."""
        if self._engine.dialect.name != "postgresql":
            return
        try:
            if self._connection is None:
                self._connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
            query = text("SELECT pg_try_advisory_lock(CAST(:ours AS integer), CAST(:study AS integer))")
            is_ours = self._connection.scalar(query, {"ours": _OUR_LOCKS, "study": self._number})
        except SQLAlchemyError:
            self._disconnect()
            raise
        if not is_ours:
            raise self._refusal()

    def close(self) -> None:
        self._disconnect()
        self._files.close()

    def _disconnect(self) -> None:
        if self._connection is not None:
            # Back in the pool, it would keep the lock.
            self._connection.invalidate()
            self._connection.close()
        self._connection = None

    def _open(self, path: Path) -> int:
        return self._files.enter_context(path.open("a")).fileno()

    def _refusal(self) -> TuneError:
        return TuneError(f"study {self._name} is being run by another process.\nUse --study NAME for a second one.")
