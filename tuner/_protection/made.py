"""Knows which of the real files a trial has made, and whether anybody else has touched them since.

inotify reports what happens to a file, but not who did it. So each call of the trial's is owed its events, and an
event that is not owed is somebody else's.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import stat
import struct
from collections import Counter
from collections.abc import Iterator

from tuner._protection import mounts
from tuner._protection.kept import is_within

_WRITTEN, _MOVED_FROM, _MOVED_TO, _CREATED, _DELETED = 0x8, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _NOT_ONCE_DELETED = 0x4000, 0x4000000
_EVENT = struct.Struct("iIII")
# These refuse leases whoever has the file open.
_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb")
_libc = ctypes.CDLL(None, use_errno=True)


class _Record:
    def __init__(self) -> None:
        self.owed: Counter[int] = Counter()
        self.is_touched = False
        self.is_watched = True
        # As the file was after its latest event. A writer on another host causes none.
        self.state: tuple[int, int, int] | None = None


class Made:
    def __init__(self) -> None:
        self.events = int(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        if self.events < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "inotify")
        self._records: dict[str, _Record] = {}
        self._folders: dict[int, str] = {}

    def has(self, path: str) -> bool:
        """Whether the trial made it, and it is still the trial's alone."""
        return path in self._records and not self._records[path].is_touched

    def expect_new(self, path: str) -> None:
        if path not in self._records:
            self._add(path, _Record(), _CREATED)

    def expect_write(self, path: str) -> None:
        self._records[path].owed[_WRITTEN] += 1

    def expect_replacement(self, path: str) -> None:
        self._records[path].owed[_MOVED_TO] += 1

    def expect_change(self, path: str) -> None:
        self._records[path].state = None

    def expect_move(self, source: str, target: str) -> None:
        """Both names have the record until the move is seen, since it may fail."""
        self._add(target, self._records[source], _MOVED_TO)
        if os.path.isdir(source):
            for path in self._below(source):
                self._records[target + path[len(source) :]] = self._records[path]

    def read_events(self) -> None:
        moved: dict[int, str] = {}
        for mask, cookie, path in self._events():
            if mask & _OVERFLOW:
                for each in self._records.values():
                    each.is_watched = False
            elif mask & (_DELETED | _MOVED_FROM):
                self._records.pop(path, None)
                moved[cookie] = path
            elif record := self._records.get(path):
                kind = mask & (_CREATED | _WRITTEN | _MOVED_TO)
                record.owed[kind] -= 1
                record.is_touched |= record.owed[kind] < 0
                if kind != _WRITTEN and os.path.isfile(path):
                    # inotify merges equal events that follow one another. Those of a second watch come between them.
                    _libc.inotify_add_watch(self.events, os.fsencode(path), _WRITTEN)
                record.state = _state(path)
                if mask & _MOVED_TO and cookie in moved:
                    self._follow(moved[cookie], path)

    def remove_all(self) -> list[str]:
        """Once the trial has ended, removes what is its alone, and returns the rest."""
        self.read_events()
        # It would end this process if somebody opened a file while we hold its lease.
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        for path in sorted(filter(self.has, self._records)):
            if os.path.isdir(path) and not os.path.islink(path) and not os.access(path, os.W_OK | os.X_OK):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
        left = []
        for path in sorted(self._records, reverse=True):
            with contextlib.suppress(OSError):
                self._remove(path)
            if os.path.lexists(path):
                left.append(path)
        return sorted(left)

    def own_files(self) -> list[str]:
        self.read_events()
        return [path for path in self._records if self.has(path) and (os.path.islink(path) or os.path.isfile(path))]

    def _add(self, path: str, record: _Record, event: int) -> None:
        folder = os.path.dirname(path)
        mask = _WRITTEN | _MOVED_FROM | _MOVED_TO | _CREATED | _DELETED | _NOT_ONCE_DELETED
        watch = _libc.inotify_add_watch(self.events, os.fsencode(folder), mask)
        if watch >= 0:
            self._folders[watch] = folder
        # Otherwise the call fails, and the name may later be somebody else's.
        if os.access(folder, os.W_OK):
            record.owed[event] += 1
            record.is_watched &= watch >= 0
            self._records[path] = record

    def _follow(self, source: str, target: str) -> None:
        """A watch stays with its folder when that is moved."""
        for watch, folder in self._folders.items():
            if is_within(folder, source):
                self._folders[watch] = target + folder[len(source) :]
        if os.path.isdir(target):
            for path in self._below(source):
                del self._records[path]

    def _below(self, folder: str) -> list[str]:
        return [path for path in self._records if path.startswith(folder + "/")]

    def _events(self) -> Iterator[tuple[int, int, str]]:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self.events, 1 << 16):
                while data:
                    watch, mask, cookie, size = _EVENT.unpack_from(data)
                    name, data = data[_EVENT.size : _EVENT.size + size], data[_EVENT.size + size :]
                    yield mask, cookie, os.path.join(self._folders.get(watch, ""), os.fsdecode(name.rstrip(b"\0")))

    def _remove(self, path: str) -> None:
        record, mode = self._records[path], os.lstat(path).st_mode
        if record.is_touched or not record.is_watched:
            return
        if stat.S_ISDIR(mode):
            os.rmdir(path)
        elif not stat.S_ISREG(mode):
            os.unlink(path)
        elif record.state in (None, _state(path)):
            with open(path, "rb") as file:
                if not _is_open_elsewhere(file.fileno(), path):
                    os.unlink(path)


def _state(path: str) -> tuple[int, int, int] | None:
    try:
        seen = os.lstat(path)
    except OSError:
        return None
    return seen.st_ino, seen.st_size, seen.st_mtime_ns


def _is_open_elsewhere(descriptor: int, path: str) -> bool:
    """The kernel grants a lease only on a file that nobody else has open."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        return not mounts.mount_of(path, mounts.mounted()).filesystem.startswith(_NETWORK_FILESYSTEMS)
    except OSError:
        return False
    return False
