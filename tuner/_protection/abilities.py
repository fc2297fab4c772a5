"""Tries, in a process of its own, which protections this system allows."""

import contextlib
import errno
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable

from tuner._protection import mounts, seccomp
from tuner._protection.messages import Abilities, Privacy
from tuner._protection.view import View
from tuner._protection.watcher import Watcher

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
    no_holding, way_to_holding = _why_no_holding(hold_error) if hold_error else (None, "")
    uncovered = {} if view_error else _uncovered()
    sys.stdout.buffer.write(Abilities(no_view, way_to_view, no_holding, way_to_holding, uncovered).encode())


def _why_no_holding(error: int) -> tuple[str, str]:
    """The cause, and how to lift it."""
    if error == errno.EBUSY:
        return (
            "something else already has a seccomp listener on tune's system calls, and Linux allows only one",
            "WSL2 does so under mirrored networking, which networkingMode=nat in .wslconfig turns off. "
            "So do some sandboxes and container runtimes",
        )
    cause = f"it does not let tune watch a program's system calls: {os.strerror(error)}"
    return cause, "That needs Linux 5.9 or later on x86-64 or 64-bit Arm"


def _uncovered() -> dict[str, str]:
    """Only building a view shows which folders refuse an overlay. If that fails, the first launch says why."""
    uncovered: dict[str, str] = {}
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        scratch = os.path.realpath(tempfile.mkdtemp("", "tune-"))
        # Never as a tree, since real files are mounted below it.
        cleanup.callback(os.rmdir, scratch)
        privacy = Privacy([], [], f"{scratch}/kept", "nothing", has_view=True, can_hold_calls=False, most_at_once=1)
        view = View(privacy, Watcher(print), reaches_sockets=False)
        cleanup.callback(view.close)
        uncovered = view.uncovered
        view.build()
    return uncovered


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
