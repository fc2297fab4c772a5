"""Lets a trial's sockets reach one another and tune, and nothing else."""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator
from typing import ClassVar

from tuner._protection.file_calls import socket_path
from tuner._protection.kept import is_within
from tuner._protection.lookups import NAME_SERVER_PORT, take_lookup
from tuner._protection.seccomp import DONE_BY_US, LET_THROUGH, Held, When
from tuner._protection.sockets import endpoint_in, receivers_at, unix_sockets
from tuner._protection.watcher import Watcher

_PROTOCOLS = {"TCP": "tcp", "MPTCP": "tcp", "UDP": "udp"}
_LONGEST_ADDRESS = 128
# The size of a `struct mmsghdr`, and the most that the kernel takes at once.
_MESSAGE_BYTES, _MOST_MESSAGES = 64, 1024


class Network:
    calls: ClassVar[dict[str, When | None]] = {
        **dict.fromkeys(("bind", "listen", "connect", "sendmsg", "sendmmsg")),
        "sendto": When(5, 0xFFFFFFFF),
    }

    def __init__(self, reachable: list[str], watcher: Watcher) -> None:
        """`reachable` are the folders of tune's own sockets."""
        self._reachable, self._watcher = reachable, watcher
        self._own_inodes: set[int] = set()
        self._own_paths: set[str] = set()
        self._just_bound: list[str] = []
        self._own_files: set[tuple[int, int, int]] = set()

    def judge(self, held: Held) -> int:
        if held.name == "bind":
            return self._bind_verdict(held, held.read(*held.arguments[1:3]))
        if held.name == "listen":
            self._note_socket(held)
            # Its file may be renamed from now on.
            self._own_files.update(filter(None, map(_identity, self._just_bound)))
            self._just_bound.clear()
            return LET_THROUGH
        for address in _addresses(held):
            if (verdict := self._verdict(held, address)) != LET_THROUGH:
                return verdict
        return LET_THROUGH

    def _bind_verdict(self, held: Held, address: bytes) -> int:
        self._note_socket(held)
        if (path := socket_path(held, address)) and not os.path.lexists(path):
            self._own_paths.add(path)
            self._just_bound.append(path)
        if struct.unpack_from("H", address)[0] not in (socket.AF_INET, socket.AF_INET6):
            return LET_THROUGH
        target, protocol = endpoint_in(address), _protocol_of(held)
        # With SO_REUSEPORT it would join another server, and take some of its clients.
        is_taken = target.port and protocol and receivers_at(target, protocol) - self._own_inodes
        return errno.EADDRINUSE if is_taken else LET_THROUGH

    def _note_socket(self, held: Held) -> None:
        self._own_inodes.add(os.stat(_socket_of(held)).st_ino)

    def _verdict(self, held: Held, address: bytes) -> int:
        family = struct.unpack_from("H", address)[0]
        # The first talks to the kernel, and the second ends a connection.
        if family == socket.AF_NETLINK or (family == socket.AF_UNSPEC and held.name == "connect"):
            return LET_THROUGH
        if family == socket.AF_UNIX:
            return self._unix_verdict(held, address)
        if family in (socket.AF_INET, socket.AF_INET6, socket.AF_UNSPEC):
            return self._internet_verdict(held, address)
        self._watcher.refuse_address(f"an address of the socket family {family}")
        return errno.ENETUNREACH

    def _unix_verdict(self, held: Held, address: bytes) -> int:
        if name := socket_path(held, address):
            is_ours = name in self._own_paths or any(is_within(name, folder) for folder in self._reachable)
            is_foreign = not is_ours and os.path.exists(name) and _identity(name) not in self._own_files
        else:
            name = os.fsdecode(address[2:].replace(b"\0", b"@"))
            if name in self._own_paths:
                return LET_THROUGH
            # A connection that has not been accepted yet is listed under its listener's name too.
            inodes = {inode for each, inode in unix_sockets() if each == name}
            if not inodes:
                return errno.ECONNREFUSED
            is_foreign = inodes.isdisjoint(self._own_inodes)
            if not is_foreign:
                self._own_paths.add(name)
        if is_foreign:
            self._watcher.refuse_address(f"the socket {name}")
        return errno.ECONNREFUSED if is_foreign else LET_THROUGH

    def _internet_verdict(self, held: Held, address: bytes) -> int:
        target = endpoint_in(address)
        protocol = _protocol_of(held)
        if protocol == "udp":
            # It gets a port by sending, and may be answered there.
            self._note_socket(held)
        receivers = receivers_at(target, protocol) if protocol else set()
        is_here = target.is_on_this_machine() if receivers else target.is_loopback
        if is_here and receivers and receivers <= self._own_inodes:
            return LET_THROUGH
        if is_here and protocol and not receivers and target.port != NAME_SERVER_PORT:
            # Nothing is there yet, as when a rank is quicker than the one that it waits for.
            return errno.ECONNREFUSED if protocol == "tcp" else LET_THROUGH
        if (protocol, target.port, held.name) == ("udp", NAME_SERVER_PORT, "connect"):
            with contextlib.suppress(OSError):
                take_lookup(held, self._watcher)
                return DONE_BY_US
        # The C library connects to port 0 only to sort a name's addresses.
        if target.port or protocol != "udp":
            self._watcher.refuse_address(str(target))
        return errno.ECONNREFUSED if is_here else errno.ENETUNREACH


def _socket_of(held: Held) -> str:
    return f"/proc/{held.thread}/fd/{held.integer(0)}"


def _protocol_of(held: Held) -> str | None:
    return _PROTOCOLS.get(os.getxattr(_socket_of(held), "system.sockprotoname").decode().rstrip("v6\0"))


def _identity(path: str) -> tuple[int, int, int] | None:
    """With its time, since the number of a deleted file is used again."""
    try:
        seen = os.stat(path)
    except OSError:
        return None
    return seen.st_dev, seen.st_ino, seen.st_mtime_ns


def _addresses(held: Held) -> Iterator[bytes]:
    """Those that the call names. What is sent without one goes where the socket was let connect."""
    arguments = held.arguments
    if held.name in ("connect", "sendto"):
        places = [tuple(arguments[1:3] if held.name == "connect" else arguments[4:6])]
    else:
        count = min(arguments[2] & 0xFFFFFFFF, _MOST_MESSAGES) if held.name == "sendmmsg" else 1
        headers = held.read(arguments[1], _MESSAGE_BYTES * count)
        places = [struct.unpack_from("PI", headers, _MESSAGE_BYTES * index) for index in range(count)]
    for pointer, size in places:
        if pointer and size & 0xFFFFFFFF > 1:
            yield held.read(pointer, min(size & 0xFFFFFFFF, _LONGEST_ADDRESS))
