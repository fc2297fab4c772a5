"""Reads from a held system call which files it would change, and how."""

import os
import socket
import struct
from typing import NamedTuple

from tuner._protection.seccomp import Held, When

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CURRENT_FOLDER = -100
_LONGEST_PATH = 4096


class _Operand(NamedTuple):
    """Which arguments name a file: a path, from a folder's descriptor; or a descriptor alone."""

    path: int | None
    descriptor: int | None = None
    follows_link: bool = True


class _Signature(NamedTuple):
    effect: str
    operands: tuple[_Operand, ...]
    flags: int | None = None


class FileCall(NamedTuple):
    # "open" writes, "make" and "link" fail if the last file exists, "move" may replace it, and the rest is "change".
    effect: str
    paths: list[str]
    flags: int = 0


def _name(path: int, descriptor: int | None = None) -> _Operand:
    return _Operand(path, descriptor, follows_link=False)


_SIGNATURES = {
    "open": _Signature("open", (_Operand(0),), flags=1),
    "openat": _Signature("open", (_Operand(1, 0),), flags=2),
    "creat": _Signature("open", (_Operand(0),)),
    "truncate": _Signature("change", (_Operand(0),)),
    "mkdir": _Signature("make", (_name(0),)),
    "mkdirat": _Signature("make", (_name(1, 0),)),
    "mknod": _Signature("make", (_name(0),)),
    "mknodat": _Signature("make", (_name(1, 0),)),
    "symlink": _Signature("make", (_name(1),)),
    "symlinkat": _Signature("make", (_name(2, 1),)),
    "link": _Signature("link", (_name(0), _name(1))),
    "linkat": _Signature("link", (_name(1, 0), _name(3, 2))),
    "rename": _Signature("move", (_name(0), _name(1))),
    "renameat": _Signature("move", (_name(1, 0), _name(3, 2))),
    "renameat2": _Signature("move", (_name(1, 0), _name(3, 2))),
    "unlink": _Signature("change", (_name(0),)),
    "unlinkat": _Signature("change", (_name(1, 0),)),
    "rmdir": _Signature("change", (_name(0),)),
    "chmod": _Signature("change", (_Operand(0),)),
    "fchmod": _Signature("change", (_Operand(None, 0),)),
    "fchmodat": _Signature("change", (_Operand(1, 0),)),
    "fchmodat2": _Signature("change", (_Operand(1, 0),)),
    "chown": _Signature("change", (_Operand(0),)),
    "lchown": _Signature("change", (_name(0),)),
    "fchown": _Signature("change", (_Operand(None, 0),)),
    "fchownat": _Signature("change", (_Operand(1, 0),)),
    "utimensat": _Signature("change", (_Operand(1, 0),)),
    "setxattr": _Signature("change", (_Operand(0),)),
    "removexattr": _Signature("change", (_Operand(0),)),
}
EVERY_CHANGE: dict[str, When | None] = {
    "bind": None,
    **{name: When(each.flags, _WRITING) if each.flags else None for name, each in _SIGNATURES.items()},
}


def writes_to_existing_files(*, with_emptying: bool) -> dict[str, When | None]:
    unless = os.O_EXCL if with_emptying else os.O_EXCL | os.O_TRUNC
    opens = {"open": When(1, _WRITING, unless), "openat": When(2, _WRITING, unless)}
    return {**opens, "truncate": None, **({"creat": None} if with_emptying else {})}


def file_call(held: Held) -> FileCall:
    if held.name == "bind":
        path = socket_path(held, held.read(*held.arguments[1:3]))
        return FileCall("make", [path] if path else [])
    signature = _SIGNATURES[held.name]
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC if held.name == "creat" else 0
    flags = held.arguments[signature.flags] if signature.flags else flags
    return FileCall(signature.effect, [_path(held, operand) for operand in signature.operands], flags)


def socket_path(held: Held, address: bytes) -> str | None:
    """The file that a socket's address names, if it names one."""
    name = address[2:].partition(b"\0")[0]
    if not name or struct.unpack_from("H", address)[0] != socket.AF_UNIX:
        return None
    return _resolved(held.thread, os.fsdecode(name))


def _resolved(thread: int, name: str, descriptor: int = _CURRENT_FOLDER, *, follows_link: bool = True) -> str:
    """The full path of what that thread means by this name."""
    if not name.startswith("/"):
        start = os.readlink(f"/proc/{thread}/{'cwd' if descriptor == _CURRENT_FOLDER else f'fd/{descriptor}'}")
        name = os.path.join(start, name)
    # These would otherwise be resolved to our own descriptors.
    for alias in ("/proc/self/fd/", "/dev/fd/"):
        name = f"/proc/{thread}/fd/{name[len(alias) :]}" if name.startswith(alias) else name
    if follows_link and name not in ("/dev/stdout", "/dev/stderr"):
        return os.path.realpath(name)
    folder, last = os.path.split(name.rstrip("/") or "/")
    return os.path.normpath(os.path.join(os.path.realpath(folder), last))


def _path(held: Held, operand: _Operand) -> str:
    descriptor = _CURRENT_FOLDER if operand.descriptor is None else held.integer(operand.descriptor)
    name = b""
    if operand.path is not None and held.arguments[operand.path]:
        name = held.read(held.arguments[operand.path], _LONGEST_PATH).partition(b"\0")[0]
    return _resolved(held.thread, os.fsdecode(name), descriptor, follows_link=operand.follows_link)
