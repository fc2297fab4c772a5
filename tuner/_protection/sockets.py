"""The kernel's tables of the sockets on this machine."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_LISTENING = "0A"
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"


class Endpoint(NamedTuple):
    # Four bytes or sixteen.
    host: bytes
    port: int

    @property
    def is_any_host(self) -> bool:
        return not any(self.host)

    @property
    def is_loopback(self) -> bool:
        return self.is_any_host or (self.host[0] == 127 if len(self.host) == 4 else self.host == bytes(15) + b"\1")

    def is_on_this_machine(self) -> bool:
        """A datagram socket sends nothing when it connects, and takes the host's own address as its source."""
        if self.is_loopback:
            return True
        with contextlib.suppress(OSError), socket.socket(self._family, socket.SOCK_DGRAM) as probe:
            probe.connect((self._name, self.port))
            return bool(probe.getsockname()[0] == self._name)
        return False

    def __str__(self) -> str:
        return f"{self._name}:{self.port}" if len(self.host) == 4 else f"[{self._name}]:{self.port}"

    @property
    def _family(self) -> int:
        return socket.AF_INET if len(self.host) == 4 else socket.AF_INET6

    @property
    def _name(self) -> str:
        return socket.inet_ntop(self._family, self.host)


def endpoint_in(address: bytes) -> Endpoint:
    """From a `sockaddr_in` or a `sockaddr_in6`."""
    is_ipv6 = struct.unpack_from("H", address)[0] == socket.AF_INET6
    host = address[8:24].removeprefix(_IPV4_IN_IPV6) if is_ipv6 else address[4:8]
    return Endpoint(host, int.from_bytes(address[2:4]))


def receivers_at(target: Endpoint, protocol: str) -> set[int]:
    """The inodes of the sockets that could receive what is sent to this address of this machine."""
    found = set()
    for bound, inode in _bound_sockets(protocol):
        # A socket on any IPv6 address takes IPv4 too, and not the other way round.
        takes_any = bound.is_any_host and len(bound.host) >= len(target.host)
        if bound.port == target.port and (takes_any or bound.host == target.host or target.is_any_host):
            found.add(inode)
    return found


def unix_sockets() -> Iterator[tuple[str, int]]:
    """The name and the inode of each that has a name. In an abstract name, @ stands for a zero byte."""
    with open("/proc/net/unix", errors="surrogateescape") as table:
        next(table)
        for line in table:
            if len(fields := line.rstrip("\n").split(None, 7)) == 8 and fields[6].isdecimal():
                yield fields[7], int(fields[6])


def _bound_sockets(protocol: str) -> Iterator[tuple[Endpoint, int]]:
    for version in ("", "6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{protocol}{version}") as table:
            next(table)
            for fields in map(str.split, table):
                # The listening sockets come first, and a busy host has very many others.
                if protocol == "tcp" and fields[3] != _LISTENING:
                    break
                words, _, port = fields[1].partition(":")
                host = b"".join(struct.pack("I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
                yield Endpoint(host.removeprefix(_IPV4_IN_IPV6), int(port, 16)), int(fields[9])
