"""Keeps two studies off the same CPUs, where they would spoil each other's times.

Each CPU is a range of one shared file.
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection

from tuner._core.errors import TuneError
from tuner._core.locks import try_lock, unlock_all
from tuner._runtime.base.sysfs import format_list

# Not under TMPDIR, which differs between users and batch jobs.
_PATH = "/tmp/tune-cpus.lock"
# The bytes of one CPU, which name its holder.
_RECORD = 128


class CpusTaken(TuneError):
    pass


class CpuLock:
    def __init__(self, cpus: Collection[int], holder: str, on_wait: Callable[[str], None] | None = None) -> None:
        """Takes the CPUs or, without `on_wait`, raises."""
        self._file = _open_shared()
        told = False
        while taken := self._try(cpus):
            other = os.pread(self._file, _RECORD, taken[0] * _RECORD).decode(errors="ignore").strip("\0 ")
            message = f"CPUs {format_list(taken)} are held by {other or 'another study'}."
            if on_wait is None:
                self.close()
                raise CpusTaken(f"{message}\nPass --wait to start when it ends, or use other CPUs with taskset.")
            if not told:
                on_wait(f"{message} Waiting.")
            told = True
            time.sleep(1)
        label = f"process {os.getpid()}, {holder}".encode(errors="replace")[:_RECORD].ljust(_RECORD)
        for cpu in cpus:
            with contextlib.suppress(OSError):
                os.pwrite(self._file, label, cpu * _RECORD)

    def close(self) -> None:
        os.close(self._file)

    def _try(self, cpus: Collection[int]) -> list[int]:
        """Take all of the CPUs, or none and return those that another process has."""
        taken = [cpu for cpu in cpus if not try_lock(self._file, cpu * _RECORD, _RECORD)]
        if taken:
            unlock_all(self._file)
        return taken


def _open_shared() -> int:
    try:
        # In a sticky folder, the kernel may refuse O_CREAT on another user's file.
        with contextlib.suppress(FileExistsError):
            created = os.open(_PATH, os.O_RDWR | os.O_CREAT | os.O_EXCL)
            os.fchmod(created, 0o666)
            return created
        shared = os.open(_PATH, os.O_RDWR | os.O_NOFOLLOW)
    except OSError as error:
        raise TuneError(
            f"{_PATH}, which keeps studies off each other's CPUs, cannot be opened: {error.strerror}."
        ) from error
    return shared
