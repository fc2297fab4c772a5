"""The temporary folder of one measurer. One that a killed controller has left is removed by the next."""

import contextlib
import fcntl
import glob
import os
import socket
import tempfile
import weakref
import zlib

from tuner._protection.kept import remove_tree


class Scratch:
    def __init__(self) -> None:
        # Hosts may share their temporary folder and not its locks.
        prefix = f"tune-kept-{zlib.crc32(socket.gethostname().encode()):08x}-"
        _remove_abandoned(prefix)
        self.folder = os.path.realpath(tempfile.mkdtemp("", prefix))
        # It gets its name only once it is locked.
        lock = os.open(f"{self.folder}/draft", os.O_WRONLY | os.O_CREAT)
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(f"{self.folder}/draft", f"{self.folder}/lock")
        self.close = weakref.finalize(self, _remove, self.folder, lock)


def _remove(folder: str, lock: int) -> None:
    remove_tree(folder)
    os.close(lock)


def _remove_abandoned(prefix: str) -> None:
    for folder in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{prefix}*")):
        with contextlib.suppress(OSError), open(f"{folder}/lock", "r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.lstat(folder).st_uid == os.geteuid():
                remove_tree(folder)
