"""The connection to Optuna's storage: kept free of passwords in all output, and patient with an outage."""

import contextlib
import fcntl
import json
import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

import optuna
from optuna.exceptions import StorageInternalError
from pydantic import ValidationError
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from tuner._core.errors import InputError, TuneError
from tuner._storage.files import keep_to_owner
from tuner._storage.study_lock import StudyLock

T = TypeVar("T")
# Long enough for a server to restart.
_OUTAGE_SECONDS = 30
_ERRORS = (SQLAlchemyError, StorageInternalError, sqlite3.Error)
_DAMAGED = "It is damaged or was cut short, and tune has not changed it. Restore a copy, or use another --storage."


class Database:
    def __init__(self, address: str, *, create: bool, notify: Callable[[str], None] = lambda text: None) -> None:
        url = _parsed(address)
        self._notify = notify
        self._lock: StudyLock | None = None
        self._passwords = [str(secret) for secret in (url.password, url.query.get("password")) if secret]
        self.shown = unquote(url.difference_update_query(["password"]).render_as_string(hide_password=True))
        self.is_file = url.get_backend_name() == "sqlite"
        self.patient = not self.is_file
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        if self.is_file:
            # The study that is returned to a program must outlive a change of its working folder.
            url = url.set(database=os.path.abspath(str(url.database)))
        options = {"timeout": 30} if self.is_file else {"connect_timeout": 10}
        with contextlib.ExitStack() as stack:
            if self.is_file and url.database:
                self._prepare_file(Path(url.database), create, stack)
            try:
                self.storage = optuna.storages.RDBStorage(
                    url.render_as_string(hide_password=False),
                    engine_kwargs={"pool_pre_ping": True, "connect_args": options},
                )
            except ImportError as error:
                raise InputError(
                    f"{self.shown} needs a database driver.\nFor PostgreSQL, install the [postgres] extra."
                ) from error
            except ArgumentError as error:
                raise InputError(f"--storage {self.shown}: {self._cause(error)}") from None
            except (*_ERRORS, RuntimeError) as error:
                raise TuneError(f"{self.shown} cannot be opened: {self._cause(error)}\n{self._advice(error)}") from None

    @contextlib.contextmanager
    def only_controller_of(self, study: str, folder: Path) -> Iterator[None]:
        with contextlib.closing(StudyLock(self.storage.engine, study, folder)) as lock:
            lock.acquire()
            self._lock = lock
            try:
                yield
            finally:
                self._lock = None

    def call(self, operation: Callable[[], T]) -> T:
        """A server gets some time to come back; a file that fails will go on failing."""
        give_up, told = time.monotonic() + (_OUTAGE_SECONDS if self.patient else 0), False
        while True:
            try:
                if self._lock:
                    self._lock.renew()
                return operation()
            except (json.JSONDecodeError, ValidationError):
                raise TuneError(f"{self.shown} holds a record that cannot be read.\n{_DAMAGED}") from None
            except _ERRORS as error:
                if time.monotonic() >= give_up:
                    raise TuneError(f"{self.shown} failed: {self._cause(error)}\n{self._advice(error)}") from None
                if not told:
                    self._notify(f"{self.shown} does not answer. Trying again for {_OUTAGE_SECONDS} s.")
                told = True
                time.sleep(1)

    def _prepare_file(self, path: Path, create: bool, stack: contextlib.ExitStack) -> None:
        if not create and not path.exists():
            raise InputError(
                f"there is no study yet: {os.path.relpath(path)} does not exist.\nStart one with: tune --target train"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        if create:
            # It holds what programs have printed. SQLite gives its journal the same mode.
            if not path.exists():
                path.touch(0o600)
            keep_to_owner(path)
        # Two studies that start together would both create the tables. Some network file systems have no flock.
        folder = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)

    def _cause(self, error: BaseException) -> str:
        while error.__cause__:
            error = error.__cause__
        text = str(error).strip().partition("\n")[0]
        for password in self._passwords:
            text = text.replace(password, "***")
        return f"{text.rstrip('.')}."

    def _advice(self, error: BaseException) -> str:
        if re.search("malformed|not a database", self._cause(error)):
            return _DAMAGED
        if self.is_file:
            return (
                "Nothing in it was changed. Free space or mend its permissions and run the "
                "same command, or use another --storage."
            )
        return "Finished trials are kept. Once it is back, the same command resumes."


def _parsed(address: str) -> URL:
    try:
        url = make_url(address)
    except (ArgumentError, ValueError):
        url = None
    # An unescaped @ in a password would make the rest of it part of the host, which is shown.
    if (
        url is None
        or re.search("@.*@", address.partition("?")[0])
        or (url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"))
    ):
        raise InputError(
            "--storage needs a URL such as sqlite:///studies/tune.db or postgresql://user:password@host/database.\n"
            "In a password, write @ as %40."
        )
    return url
