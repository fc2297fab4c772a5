"""Mount namespaces and mounts, which need no root where the kernel offers user namespaces."""

import ctypes
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from tuner._protection.kept import is_within

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_RDONLY, _REMOUNT, _BIND, _REC, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_DETACH = 2
# A remount in a user namespace must repeat these.
_LOCKED = {os.ST_NOSUID: 2, os.ST_NODEV: 4, os.ST_NOEXEC: 8}
_libc = ctypes.CDLL(None, use_errno=True)


class Mount(NamedTuple):
    filesystem: str
    is_read_only: bool


def _checked(result: int, what: str) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), what)


def enter_namespace() -> bool:
    """Give this process mounts of its own. True if that took a user namespace, in which it keeps its ids."""
    user, group = os.geteuid(), os.getegid()
    needs_user_namespace = bool(_libc.unshare(_CLONE_NEWNS))
    if needs_user_namespace:
        _checked(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS), "unshare")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("none", "/", None, _REC | _PRIVATE)
    return needs_user_namespace


def _mount(source: str, target: str, filesystem: str | None, flags: int, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), filesystem and filesystem.encode()
    _checked(_libc.mount(*arguments, ctypes.c_ulong(flags), os.fsencode(options)), target)


def bind(source: str, target: str) -> None:
    _mount(source, target, None, _BIND | _REC)


def bind_alone(source: str, target: str) -> None:
    """`source` must have no mount below it, other than those that this process has made."""
    _mount(source, target, None, _BIND)


def bind_read_only(source: str, target: str) -> None:
    bind_alone(source, target)
    try:
        locked = sum(flag for seen, flag in _LOCKED.items() if os.statvfs(target).f_flag & seen)
        _mount("none", target, None, _REMOUNT | _BIND | _RDONLY | locked)
    except OSError:
        detach(target)
        raise


def tmpfs(target: str) -> None:
    _mount("tmpfs", target, "tmpfs", 0)


def overlay(lower: str, upper: str, work: str, target: str, *, in_user_namespace: bool) -> None:
    # Through descriptors, since a comma or a colon in a path would end the option.
    descriptors = [os.open(path, os.O_PATH) for path in (lower, upper, work)]
    layers = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(*descriptors)
    # Without `volatile`, each overlay would flush the whole disk as it goes.
    options = "userxattr" if in_user_namespace else "redirect_dir=on,metacopy=off"
    try:
        _mount("overlay", target, "overlay", 0, f"{layers},{options},index=off,volatile")
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def detach(target: str) -> None:
    _checked(_libc.umount2(os.fsencode(target), _DETACH), target)


def mount_point_of(path: str, table: dict[str, Mount]) -> str:
    """Empty within a chroot whose table lacks the root."""
    return max((each for each in table if is_within(path, each)), key=len, default="")


def mount_of(path: str, table: dict[str, Mount]) -> Mount:
    return table.get(mount_point_of(path, table), Mount("", False))


def mounted() -> dict[str, Mount]:
    """Without the mounts that a later one hides, whose type would be taken for that of the files at their path."""
    found, places = {}, {}
    with open("/proc/self/mountinfo", errors="surrogateescape") as lines:
        for fields in map(str.split, lines):
            path = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
            places[fields[0]] = fields[1], path
            found[fields[0]] = Mount(fields[fields.index("-", 6) + 1], "ro" in fields[5].split(","))
    taken = set(places.values())

    def is_hidden(number: str) -> bool:
        parent, path = places[number]
        is_below_a_sibling = any((parent, folder) in taken for folder in _folders_above(path))
        return is_below_a_sibling or (parent != number and parent in places and is_hidden(parent))

    return {places[number][1]: mount for number, mount in found.items() if not is_hidden(number)}


def _folders_above(path: str) -> Iterator[str]:
    while (path := os.path.dirname(path)).strip("/"):
        yield path
