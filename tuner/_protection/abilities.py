"""Tries, in a process of its own, which protections this system allows."""

import errno
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable

from tuner._protection import mounts, seccomp
from tuner._protection.messages import Abilities

_SWITCHES = {
    ("kernel/apparmor_restrict_unprivileged_userns", "1"): (
        "AppArmor restricts user namespaces, as it does by default on Ubuntu 24.04",
        "An administrator allows them with: sysctl kernel.apparmor_restrict_unprivileged_userns=0",
    ),
    ("kernel/unprivileged_userns_clone", "0"): (
        "user namespaces are switched off",
        "An administrator allows them with: sysctl kernel.unprivileged_userns_clone=1",
    ),
    ("user/max_user_namespaces", "0"): (
        "user namespaces are switched off",
        "An administrator allows them with: sysctl user.max_user_namespaces=10000",
    ),
}
_DOCKER = "Docker allows them with: --security-opt seccomp=unconfined --security-opt apparmor=unconfined"
_PATIENCE_SECONDS = 30


def main() -> None:
    with tempfile.TemporaryDirectory("", "tune-") as scratch:
        view_error = _error_of(lambda: _try_view(scratch))
    no_view, way_to_view = why_no_view(view_error, "/proc") if view_error else (None, "")
    hold_error = _error_of(_try_holding)
    no_holding = f"it does not let tune watch a program's system calls: {os.strerror(hold_error)}"
    sys.stdout.buffer.write(Abilities(no_view, way_to_view, no_holding if hold_error else None).encode())


def why_no_view(error: int, proc: str) -> tuple[str, str]:
    """The cause, and how to lift it."""
    is_filtered = "Seccomp:\t2" in _text(f"{proc}/self/status")
    for (name, value), (cause, way) in _SWITCHES.items():
        if _text(f"{proc}/sys/{name}").strip() == value:
            return cause, f"{way}. {_DOCKER}" if is_filtered else way
    if is_filtered:
        return "a seccomp profile, such as Docker's default one, refuses user namespaces", _DOCKER
    return f"an overlay mount fails with '{os.strerror(error)}'", "It needs user namespaces and Linux 5.11 or later"


def _text(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def _error_of(attempt: Callable[[], None]) -> int:
    """In a child, since a process can leave neither a namespace nor a filter."""
    if not (child := os.fork()):
        code = errno.EPERM
        try:
            signal.alarm(_PATIENCE_SECONDS)
            attempt()
            code = 0
        except OSError as error:
            code = error.errno or code
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code >= 0 else errno.EPERM


def _try_view(scratch: str) -> None:
    in_user_namespace = mounts.enter_namespace()
    mounts.tmpfs(scratch)
    folders = [tempfile.mkdtemp(dir=scratch) for _ in range(4)]
    mounts.overlay(*folders, in_user_namespace=in_user_namespace)
    os.chroot(folders[-1])


def _try_holding() -> None:
    """A child's call must be held, read and let through."""
    listener = seccomp.hold({"bind": None})
    if not os.fork():
        try:
            os.closerange(0, listener + 1)
            socket.socket(socket.AF_UNIX).bind("")
        finally:
            os._exit(0)
    held = seccomp.receive(listener)
    held.read(held.arguments[1], 2)
    held.answer(seccomp.LET_THROUGH)
    os.wait()
