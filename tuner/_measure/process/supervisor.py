"""The parent of a launch's instances. It exists so that nothing outlives the controller.

It reads one message, starts the instances, judges their held calls and reports their exits. When its stdin closes, as
it does even when the controller is killed, it kills every descendant, stopped and daemonised ones included.
"""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import threading
import time

from tuner._measure.process.protocol import CannotStart, Exit, MemoryUnbound, Process, Start, Started, Unprotected
from tuner._protection.lookout import Lookout
from tuner._protection.messages import Rules
from tuner._protection.network import Network
from tuner._protection.signals import confine_signals
from tuner._protection.view import View
from tuner._protection.watcher import Watcher
from tuner._runtime.base.linux import adopt_orphans, bind, bind_memory, die_with_parent, kill_descendants
from tuner._runtime.base.messages import Message, decode


def _report(message: Message) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, message.encode())


def _protect(rules: Rules, watcher: Watcher, cleanup: contextlib.ExitStack) -> None:
    if privacy := rules.privacy:
        reaches_sockets = rules.reachable is None
        files = View(privacy, watcher, reaches_sockets) if privacy.has_view else Lookout(privacy, watcher)
        cleanup.callback(files.close)
        files.build()
    if rules.reachable is not None:
        watcher.judges.append(Network(rules.reachable, watcher))


def _unprotected(error: OSError) -> Unprotected:
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    way_on = "Pass --in-place to let it use your real files"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause, way_on = f"the disk for temporary files is full ({cause})", "Make room, or point TMPDIR at another"
    return Unprotected(f"it was not started, since its protection could not be set up: {cause}.\n{way_on}")


def _start(instance: Process, folder: str) -> "subprocess.Popen[bytes]":
    if not bind(instance.cpus, instance.numa_node):
        _report(MemoryUnbound())
    output = instance.output
    process = subprocess.Popen(
        instance.argv,
        env=instance.env,
        cwd=folder,
        stdin=0,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )
    if instance.numa_node is not None:
        bind_memory(None)
    os.close(output)
    return process


def _run_instances(order: Start, watcher: Watcher, starting: threading.Lock, closing: threading.Event) -> None:
    """In a thread of its own, whose held calls and CPUs the instances inherit."""
    try:
        watcher.hold_calls()
    except OSError as error:
        return _report(_unprotected(error))
    if order.rules.reachable is not None:
        confine_signals()
    with starting:
        if closing.is_set():
            return None
        try:
            started_at = time.monotonic()
            processes = [_start(instance, order.folder) for instance in order.processes]
        except OSError as error:
            return _report(CannotStart(f"{error.filename} cannot be started: {error.strerror}"))
    _report(Started(started_at))
    pids = [process.pid for process in processes]
    # In a blocking wait: a SIGCHLD handler would also run at each stop and continue, in the trial's time.
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status, usage = os.wait4(-1, 0)
            if pid in pids and not closing.is_set():
                code, seconds = os.waitstatus_to_exitcode(status), time.monotonic() - started_at
                _report(Exit(pids.index(pid), code, seconds, usage.ru_maxrss * 1024))
    return None


def main() -> None:
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # When memory runs out, the kernel should take a trial rather than the user's other work.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    order: Start = decode(sys.stdin.buffer.readline())
    # The instances get an empty stdin from us, since opening one would be a held call.
    controller = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    watcher, starting, closing = Watcher(_report), threading.Lock(), threading.Event()
    with contextlib.ExitStack() as cleanup:
        try:
            try:
                _protect(order.rules, watcher, cleanup)
            except OSError as error:
                _report(_unprotected(error))
            else:
                threading.Thread(target=_run_instances, args=(order, watcher, starting, closing), daemon=True).start()
            watcher.run_until_closed(controller)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with starting:
                closing.set()
            kill_descendants()
    # The controller waits for this, and Python's own shutdown takes milliseconds.
    os._exit(0)
