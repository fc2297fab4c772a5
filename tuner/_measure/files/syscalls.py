"""Has the kernel hold each system call that could change a file, until the supervisor has seen it (seccomp)."""

import ctypes
import errno
import fcntl
import os
import struct
from dataclasses import dataclass

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOAD, _EQUALS, _HAS_BITS, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _HOLD, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_FILTER, _NEW_LISTENER, _NO_NEW_PRIVILEGES, _CONTINUE = 1, 8, 38, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CURRENT_FOLDER = -100
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class Operand:
    """Which arguments name a file: a path, from a folder's descriptor; or a descriptor alone."""

    path: int | None
    descriptor: int | None = None
    follows_link: bool = True


@dataclass(frozen=True)
class Syscall:
    # On x86-64, and on 64-bit Arm.
    numbers: tuple[int, int | None]
    # "open" writes if its flags say so, "make" fails if the file exists, and "move" may replace its second file.
    effect: str
    operands: tuple[Operand, ...]
    flags: int | None = None


def _name(path: int, descriptor: int | None = None) -> Operand:
    return Operand(path, descriptor, follows_link=False)


SYSCALLS = {
    "open": Syscall((2, None), "open", (Operand(0),), flags=1),
    "openat": Syscall((257, 56), "open", (Operand(1, 0),), flags=2),
    "creat": Syscall((85, None), "open", (Operand(0),)),
    "mkdir": Syscall((83, None), "make", (_name(0),)),
    "mkdirat": Syscall((258, 34), "make", (_name(1, 0),)),
    "mknod": Syscall((133, None), "make", (_name(0),)),
    "mknodat": Syscall((259, 33), "make", (_name(1, 0),)),
    "symlink": Syscall((88, None), "make", (_name(1),)),
    "symlinkat": Syscall((266, 36), "make", (_name(2, 1),)),
    # A second name for a file would be a way to write to it.
    "link": Syscall((86, None), "move", (_name(0), _name(1))),
    "linkat": Syscall((265, 37), "move", (_name(1, 0), _name(3, 2))),
    "rename": Syscall((82, None), "move", (_name(0), _name(1))),
    "renameat": Syscall((264, 38), "move", (_name(1, 0), _name(3, 2))),
    "renameat2": Syscall((316, 276), "move", (_name(1, 0), _name(3, 2))),
    "unlink": Syscall((87, None), "change", (_name(0),)),
    "unlinkat": Syscall((263, 35), "change", (_name(1, 0),)),
    "rmdir": Syscall((84, None), "change", (_name(0),)),
    "truncate": Syscall((76, 45), "change", (Operand(0),)),
    "chmod": Syscall((90, None), "change", (Operand(0),)),
    "fchmod": Syscall((91, 52), "change", (Operand(None, 0),)),
    "fchmodat": Syscall((268, 53), "change", (Operand(1, 0),)),
    "fchmodat2": Syscall((452, 452), "change", (Operand(1, 0),)),
    "chown": Syscall((92, None), "change", (Operand(0),)),
    "lchown": Syscall((94, None), "change", (_name(0),)),
    "fchown": Syscall((93, 55), "change", (Operand(None, 0),)),
    "fchownat": Syscall((260, 54), "change", (Operand(1, 0),)),
    "utimensat": Syscall((280, 88), "change", (Operand(1, 0),)),
    "setxattr": Syscall((188, 5), "change", (Operand(0),)),
    "removexattr": Syscall((197, 14), "change", (Operand(0),)),
}
# openat2 and io_uring would get past the filter. Programs fall back to the calls above where a kernel lacks them.
_WITHHELD = (437, 425)
# The column of `Syscall.numbers`, and the number of `seccomp` itself.
_MACHINES = {"x86_64": (0, 317), "aarch64": (1, 277)}


@dataclass(frozen=True)
class Held:
    """A call that waits to be let through."""

    id: int
    effect: str
    flags: int
    paths: list[str]


def _by_number() -> dict[int, Syscall]:
    column = _MACHINES[os.uname().machine][0]
    return {number: call for call in SYSCALLS.values() if (number := call.numbers[column]) is not None}


def hold_changes() -> int:
    """For this process and all that it starts. Returns the descriptor at which the held calls are heard of."""
    if os.uname().machine not in _MACHINES:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    program = [(_LOAD, 0, 0, 0)]
    for number in _WITHHELD:
        program += [(_EQUALS, 0, 1, number), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for number, call in _by_number().items():
        body = [(_RETURN, 0, 0, _HOLD)]
        if call.flags is not None:
            body = [(_LOAD, 0, 0, 16 + 8 * call.flags), (_HAS_BITS, 0, 1, _WRITING), *body, (_RETURN, 0, 0, _ALLOW)]
        program += [(_EQUALS, 0, len(body), number), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    listener = int(libc.syscall(_MACHINES[os.uname().machine][1], _SET_FILTER, _NEW_LISTENER, header))
    if listener < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return listener


def receive(listener: int) -> Held:
    """Raises FileNotFoundError if the caller has been interrupted, and another OSError if it cannot be read."""
    notice = bytearray(80)
    fcntl.ioctl(listener, _RECEIVE, notice)
    call_id, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
    call = _by_number()[number]
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC if call.flags is None else arguments[call.flags]
    try:
        paths = [_path(thread, operand, arguments) for operand in call.operands]
    except FileNotFoundError:
        # A bad descriptor, for which the call will fail by itself.
        paths = []
    return Held(call_id, call.effect, flags, paths)


def answer(listener: int, held: Held, error: int = 0) -> None:
    fcntl.ioctl(listener, _SEND, struct.pack("QqiI", held.id, 0, -error, 0 if error else _CONTINUE))


def _path(thread: int, operand: Operand, arguments: list[int]) -> str:
    descriptor = _CURRENT_FOLDER if operand.descriptor is None else ctypes.c_int(arguments[operand.descriptor]).value
    name = ""
    if operand.path is not None and arguments[operand.path]:
        with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
            name = os.fsdecode(os.pread(memory.fileno(), _LONGEST_PATH, arguments[operand.path]).partition(b"\0")[0])
    if not name.startswith("/"):
        start = os.readlink(f"/proc/{thread}/{'cwd' if descriptor == _CURRENT_FOLDER else f'fd/{descriptor}'}")
        name = os.path.join(start, name)
    # These would otherwise be resolved to our own descriptors.
    for alias in ("/proc/self/fd/", "/dev/fd/"):
        name = f"/proc/{thread}/fd/{name[len(alias) :]}" if name.startswith(alias) else name
    folder, last = os.path.split(name.rstrip("/") or "/")
    is_stream = name in ("/dev/stdout", "/dev/stderr")
    return (
        os.path.realpath(name)
        if operand.follows_link and not is_stream
        else os.path.join(os.path.realpath(folder), last)
    )
