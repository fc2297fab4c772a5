"""File locks that the kernel drops when their holder dies, however it dies."""

import fcntl
import os
import struct


def try_lock(descriptor: int, start: int, length: int) -> bool:
    """The lock belongs to the open file, so that two studies in one process exclude each other too."""
    try:
        _set(descriptor, fcntl.F_WRLCK, start, length)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock_all(descriptor: int) -> None:
    _set(descriptor, fcntl.F_UNLCK, 0, 0)


def _set(descriptor: int, kind: int, start: int, length: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0))
