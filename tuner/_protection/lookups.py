"""Learns which name a trial wants to look up, since the name server's address would tell a user nothing."""

import contextlib
import socket

from tuner._protection.seccomp import Held
from tuner._protection.watcher import Watcher

NAME_SERVER_PORT = 53
_HEADER_BYTES = 12


def take_lookup(held: Held, watcher: Watcher) -> None:
    """Connects the caller to us in place of the name server. Its query is read, and then fails at once."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    with theirs:
        held.replace_descriptor(held.integer(0), theirs.fileno())

    def on_query() -> None:
        watcher.forget(ours.fileno())
        # Closing with the query unread resets the connection.
        with ours, contextlib.suppress(OSError):
            name = _name_in(ours.recv(512, socket.MSG_PEEK))
            # Ranks and servers ask for their own host's name, and go on without an answer.
            is_own = name.endswith(".arpa") or name.partition(".")[0] == socket.gethostname().partition(".")[0]
            if name and not is_own:
                watcher.refuse_address(name)

    watcher.watch(ours.fileno(), on_query)


def _name_in(query: bytes) -> str:
    labels, rest = [], query[_HEADER_BYTES:]
    while rest and rest[0]:
        labels.append(rest[1 : 1 + rest[0]].decode(errors="replace"))
        rest = rest[1 + rest[0] :]
    return ".".join(labels)
