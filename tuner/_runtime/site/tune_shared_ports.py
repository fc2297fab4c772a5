"""Lets the instances of one launch listen on one port, and keeps them off a port that anything else has.

With SO_REUSEPORT the kernel deals connections among all sockets of one user on a port. So each instance marks its port
with an abstract unix socket that names its launch. Such a mark needs no file, and ends with its process.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import time
import zlib
from collections.abc import Iterator
from typing import Any

_PATIENCE_SECONDS = 10
_bind = socket.socket.bind
_marks: list[socket.socket] = []


def install(launch: str) -> None:
    def bind_shared(self: socket.socket, address: Any) -> None:
        is_tcp = self.family in (socket.AF_INET, socket.AF_INET6) and self.type == socket.SOCK_STREAM
        if not (is_tcp and address[1]):
            return _bind(self, address)
        place = f"tune-port-{address[1]}-{zlib.crc32(str(address[0]).encode()):08x}/"
        own = f"{place}{zlib.crc32(launch.encode()):08x}/"
        with _alone_at(address[1]):
            marks = _marks_at(place)
            if not all(mark.startswith(own) for mark in marks):
                raise _in_use()
            if not marks:
                _require_free(self, address)
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            _bind(self, address)
            _marks.append(_named(f"{own}{os.urandom(8).hex()}"))
        return None

    socket.socket.bind = bind_shared  # type: ignore[method-assign,assignment]


def _in_use() -> OSError:
    return OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))


def _named(name: str) -> socket.socket:
    mark = socket.socket(socket.AF_UNIX)
    try:
        _bind(mark, f"\0{name}")
    except OSError:
        mark.close()
        raise
    return mark


@contextlib.contextmanager
def _alone_at(port: int) -> Iterator[None]:
    give_up, lock = time.monotonic() + _PATIENCE_SECONDS, None
    while lock is None:
        try:
            lock = _named(f"tune-port-{port}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > give_up:
                raise
            time.sleep(0.005)
    with lock:
        yield


def _marks_at(place: str) -> list[str]:
    with open("/proc/net/unix", errors="replace") as table:
        return [place + line.partition(f" @{place}")[2].strip() for line in table if f" @{place}" in line]


def _require_free(server: socket.socket, address: Any) -> None:
    """A socket without SO_REUSEPORT cannot be bound where anything listens."""
    with socket.socket(server.family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if server.family == socket.AF_INET6:
            option = socket.IPPROTO_IPV6, socket.IPV6_V6ONLY
            probe.setsockopt(*option, server.getsockopt(*option))
        _bind(probe, address)
