"""The parent of a launch's instances. It exists so that nothing outlives the controller.

It reads one JSON line, starts the instances and reports their exits. When its stdin closes, as it does even when
the controller is killed, it kills every descendant, stopped and daemonised ones included.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from tuner._core.linux import adopt_orphans, bind, bind_memory, die_with_parent, kill_descendants


def _report(**event: Any) -> None:
    os.write(1, json.dumps(event).encode() + b"\n")


def _start(instance: dict[str, Any], folder: str) -> "subprocess.Popen[bytes]":
    if not bind(instance["cpus"], instance["numa_node"]):
        _report(event="unbound")
    output = instance["output"]
    process = subprocess.Popen(
        instance["argv"],
        env=instance["env"],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )
    if instance["numa_node"] is not None:
        bind_memory(None)
    os.close(output)
    return process


def _report_exits(pids: list[int], started_at: float, closing: threading.Event) -> None:
    """In a blocking wait: a SIGCHLD handler would also run at each stop and continue, in the trial's time."""
    with contextlib.suppress(ChildProcessError, BrokenPipeError):
        while True:
            pid, status, usage = os.wait4(-1, 0)
            if pid in pids and not closing.is_set():
                _report(
                    event="exit",
                    instance=pids.index(pid),
                    code=os.waitstatus_to_exitcode(status),
                    seconds=time.monotonic() - started_at,
                    peak=usage.ru_maxrss * 1024,
                )


def _supervise(spec: dict[str, Any], closing: threading.Event) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # When memory runs out, the kernel should take a trial rather than the user's other work.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    started_at = time.monotonic()
    try:
        processes = [_start(instance, spec["folder"]) for instance in spec["instances"]]
    except OSError as error:
        _report(event="error", detail=f"{error.filename} cannot be started: {error.strerror}")
        processes = []
    pids = [process.pid for process in processes]
    threading.Thread(target=_report_exits, args=(pids, started_at, closing), daemon=True).start()
    sys.stdin.buffer.read()


def main() -> None:
    adopt_orphans()
    closing = threading.Event()
    try:
        _supervise(json.loads(sys.stdin.buffer.readline()), closing)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        closing.set()
        kill_descendants()
