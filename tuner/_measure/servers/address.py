"""Where requests go, who listens there, and what is sent with them."""

import ipaddress
import re
from collections.abc import Collection, Sequence
from urllib.parse import urlsplit

from tuner._core.errors import InputError
from tuner._host.ports import free_port

PORT = "{port}"
_EXAMPLE = "such as 'http://127.0.0.1:{port}/predict'"


def check_url(url: str, command: Sequence[str]) -> None:
    try:
        parts = urlsplit(url.replace(PORT, "1"))
        host, port = parts.hostname or "", parts.port
    except ValueError:
        raise InputError(f"--serve needs a URL {_EXAMPLE}.") from None
    if parts.username is not None:
        raise InputError("--serve is stored with the study, so it may hold no password. Send that with --header.")
    if parts.scheme != "http" or not port:
        raise InputError(f"--serve needs a plain http URL with a port, {_EXAMPLE}.")
    if not _is_this_machine(host):
        raise InputError(f"--serve names {host}, but tune loads only a server that it has started here. Use 127.0.0.1.")
    in_command = any(PORT in word for word in command)
    if in_command != (PORT in url):
        has, lacks = ("the command", "--serve") if in_command else ("--serve", "the command")
        raise InputError(f"{has} has {PORT} and {lacks} does not. Put it in both, or name the same port in both.")


def _is_this_machine(host: str) -> bool:
    try:
        return host in ("localhost", "0.0.0.0") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def port_for(url: str) -> int:
    return free_port() if PORT in url else urlsplit(url).port or 0


def listeners_on(port: int) -> list[int | None]:
    """The process of each listening socket, or None where that is another user's."""
    return [pid for pid, own_port in _listeners() if own_port == port]


def ports_of(processes: Collection[int]) -> list[int]:
    """The port of each socket on which one of these processes listens."""
    return [port for pid, port in _listeners() if pid in processes]


def _listeners() -> list[tuple[int | None, int]]:
    import psutil

    found = psutil.net_connections("tcp")
    return [(each.pid, each.laddr.port) for each in found if each.status == psutil.CONN_LISTEN and each.laddr]


def parse_headers(given: Sequence[str]) -> dict[str, str]:
    headers = {}
    for number, text in enumerate(given, 1):
        # The message must not repeat it.
        if not (found := re.fullmatch(r"\s*([\w.-]+)\s*:[ \t]*([ -~]*?)\s*", text, re.ASCII)):
            raise InputError(f"--header number {number} is not one line of ASCII in the form 'Name: value'.")
        headers[found[1]] = found[2]
    return headers
