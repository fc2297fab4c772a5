"""Has the kernel hold chosen system calls of a trial, in any language, until the supervisor has judged them."""

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Mapping
from typing import NamedTuple

_LOAD, _EQUALS, _AT_LEAST, _HAS_BITS, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _HOLD, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_SET_FILTER, _NO_NEW_PRIVILEGES, _CONTINUE, _AT_THAT_NUMBER = 1, 38, 1, 1
# Without the first, kernels before 5.16 turn off a kind of speculation, which slows the trial.
_ALLOW_SPECULATION, _NEW_LISTENER, _UNINTERRUPTED_ONCE_RECEIVED = 4, 8, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_WAKE_AT_ONCE = 1
# For each machine: its column of `_NUMBERS`, and the kernel's name for its calling convention.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_FIRST_X32_NUMBER = 0x40000000
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "bind": (49, 200),
    "chmod": (90, None),
    "chown": (92, None),
    "connect": (42, 203),
    "creat": (85, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "io_uring_setup": (425, 425),
    "lchown": (94, None),
    "link": (86, None),
    "linkat": (265, 37),
    "listen": (50, 201),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "removexattr": (197, 14),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "seccomp": (317, 277),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "setxattr": (188, 5),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "truncate": (76, 45),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "utimensat": (280, 88),
}
# They would get past the filter. Programs fall back to the other calls where a kernel lacks these.
_WITHHELD = ("io_uring_setup", "openat2")
# Verdicts. Any other is an error number, with which the call fails.
LET_THROUGH, DONE_BY_US = 0, -1


class When(NamedTuple):
    """A call is held if this argument has any of `bits` and none of `unless`."""

    argument: int
    bits: int
    unless: int = 0


class Held(NamedTuple):
    """A call that waits for its verdict."""

    listener: int
    id: int
    thread: int
    name: str
    arguments: list[int]

    def read(self, address: int, size: int) -> bytes:
        """From the caller's memory."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def integer(self, argument: int) -> int:
        return ctypes.c_int(self.arguments[argument]).value

    def replace_descriptor(self, theirs: int, ours: int) -> None:
        request = struct.pack("QIIII", self.id, _AT_THAT_NUMBER, ours, theirs, os.O_CLOEXEC)
        fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, request)

    def answer(self, verdict: int) -> None:
        flags = _CONTINUE if verdict == LET_THROUGH else 0
        fcntl.ioctl(self.listener, _SEND, struct.pack("QqiI", self.id, 0, -max(0, verdict), flags))


_COLUMN, _CONVENTION = _MACHINES.get(os.uname().machine, (0, None))
_NAMES = {numbers[_COLUMN]: name for name, numbers in _NUMBERS.items()}


def hold(calls: Mapping[str, When | None]) -> int:
    """Holds these calls of this thread and of all that it starts. Returns the descriptor at which they arrive."""
    if _CONVENTION is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    program = _filter(calls, _CONVENTION)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    # Kernels before 5.19 lack the first.
    for more in (_UNINTERRUPTED_ONCE_RECEIVED, 0):
        flags = _ALLOW_SPECULATION | _NEW_LISTENER | more
        if (listener := int(libc.syscall(_NUMBERS["seccomp"][_COLUMN], _SET_FILTER, flags, header))) >= 0:
            # From Linux 6.6 on, the waiting caller hands its CPU straight to the supervisor.
            with contextlib.suppress(OSError):
                fcntl.ioctl(listener, _SET_FLAGS, _WAKE_AT_ONCE)
            return listener
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def receive(listener: int) -> Held:
    """Raises FileNotFoundError if the caller has been interrupted."""
    notice = bytearray(80)
    fcntl.ioctl(listener, _RECEIVE, notice)
    call_id, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
    return Held(listener, call_id, thread, _NAMES[number], arguments)


def _filter(calls: Mapping[str, When | None], convention: int) -> list[tuple[int, int, int, int]]:
    """Each instruction has an operation, how many to skip if it holds and if it does not, and an operand."""
    allowed, held, withheld = ((_RETURN, 0, 0, result) for result in (_ALLOW, _HOLD, _NO_SUCH_CALL))
    # The calls of 32-bit programs have other numbers.
    program = [(_LOAD, 0, 0, 4), (_EQUALS, 1, 0, convention), withheld]
    program += [(_LOAD, 0, 0, 0), (_AT_LEAST, 0, 1, _FIRST_X32_NUMBER), withheld]
    bodies = {name: [withheld] for name in _WITHHELD}
    for name, when in calls.items():
        bodies[name] = [held]
        if when:
            load = (_LOAD, 0, 0, 16 + 8 * when.argument)
            bodies[name] = [load, (_HAS_BITS, 2, 0, when.unless), (_HAS_BITS, 0, 1, when.bits), held, allowed]
    for name, body in bodies.items():
        if (number := _NUMBERS[name][_COLUMN]) is not None:
            program += [(_EQUALS, 0, len(body), number), *body]
    return [*program, allowed]
