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
from tuner._measure.process.protocol import CannotStart, Exit, MemoryUnbound, Process, Start


def _report(message: Message) -> None:
    os.write(1, message.encode())


def _start(instance: Process, folder: str) -> "subprocess.Popen[bytes]":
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
        preexec_fn=die_with_parent,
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


def _supervise(order: Start, closing: threading.Event) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # When memory runs out, the kernel should take a trial rather than the user's other work.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    started_at = time.monotonic()
    try:
        processes = [_start(instance, order.folder) for instance in order.processes]
    except OSError as error:
        _report(CannotStart(f"{error.filename} cannot be started: {error.strerror}"))
        processes = []
    pids = [process.pid for process in processes]
    threading.Thread(target=_report_exits, args=(pids, started_at, closing), daemon=True).start()
    sys.stdin.buffer.read()


def main() -> None:
    adopt_orphans()
    closing = threading.Event()
    try:
        _supervise(decode(sys.stdin.buffer.readline()), closing)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        closing.set()
        kill_descendants()
