"""The parent of a launch's instances. It exists so that nothing outlives the controller.

It reads one message, starts the instances and reports their exits. When its stdin closes, as it does even when
the controller is killed, it kills every descendant, stopped and daemonised ones included.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

from tuner._core.linux import adopt_orphans, bind, bind_memory, die_with_parent, kill_descendants
from tuner._core.messages import Message, decode
from tuner._measure.files.lookout import Lookout
from tuner._measure.files.view import View, why_impossible
from tuner._measure.process.protocol import (
    CannotStart,
    Exit,
    HasView,
    MemoryUnbound,
    Privacy,
    Process,
    Start,
    Unprotected,
)

_WAYS_OUT = (
    "Allow user namespaces (in Docker: --security-opt seccomp=unconfined --security-opt apparmor=unconfined), "
    "have the program write to a new folder, or pass --in-place to let it change your files"
)


def _report(message: Message) -> None:
    os.write(1, message.encode())


def _protection(privacy: Privacy) -> View | Lookout:
    if not (reason := why_impossible()):
        _report(HasView())
        return View(privacy)

    def on_change(path: str) -> None:
        what = f"it was stopped before it could change {path}, since this system allows no private view of the files"
        _report(Unprotected(f"{what} ({reason}).\n{_WAYS_OUT}"))

    return Lookout(privacy, on_change)


def _start(instance: Process, folder: str, protection: View | Lookout | None) -> "subprocess.Popen[bytes]":
    def in_child() -> None:
        die_with_parent()
        if protection:
            protection.enter()

    if not bind(instance.cpus, instance.numa_node):
        _report(MemoryUnbound())
    output = instance.output
    process = subprocess.Popen(
        instance.argv,
        env=instance.env,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=in_child,
    )
    if instance.numa_node is not None:
        bind_memory(None)
    os.close(output)
    return process


def _report_exits(pids: list[int], started_at: float, closing: threading.Event) -> None:
    """In a blocking wait: a SIGCHLD handler would also run at each stop and continue, in the trial's time."""
    with contextlib.suppress(ChildProcessError, BrokenPipeError):
        while True:
            pid, status, usage = os.wait4(-1, 0)
            if pid in pids and not closing.is_set():
                code, seconds = os.waitstatus_to_exitcode(status), time.monotonic() - started_at
                _report(Exit(pids.index(pid), code, seconds, usage.ru_maxrss * 1024))


def _supervise(order: Start, closing: threading.Event, cleanup: contextlib.ExitStack) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # When memory runs out, the kernel should take a trial rather than the user's other work.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    processes, started_at = [], None
    try:
        protection = _protection(order.privacy) if order.privacy else None
        if protection:
            cleanup.callback(protection.close)
            protection.build()
        started_at = time.monotonic()
        processes = [_start(instance, order.folder, protection) for instance in order.processes]
    except (OSError, subprocess.SubprocessError) as error:
        if isinstance(error, OSError) and started_at:
            _report(CannotStart(f"{error.filename} cannot be started: {error.strerror}"))
        else:
            cause = f" ({error})" if isinstance(error, OSError) else ""
            _report(Unprotected(f"this system has no way to keep it from changing your files{cause}.\n{_WAYS_OUT}"))
    pids = [process.pid for process in processes]
    threading.Thread(target=_report_exits, args=(pids, started_at, closing), daemon=True).start()
    sys.stdin.buffer.read()


def main() -> None:
    adopt_orphans()
    closing = threading.Event()
    with contextlib.ExitStack() as cleanup:
        try:
            _supervise(decode(sys.stdin.buffer.readline()), closing, cleanup)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            closing.set()
            kill_descendants()
