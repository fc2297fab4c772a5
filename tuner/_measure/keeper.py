"""The parent of a launch's instances. It exists so that nothing outlives the controller.

It reads one JSON line, starts the instances and reports their exits. When its stdin closes, as it does even when
the controller is killed, it kills every descendant, stopped and daemonised ones included.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

from tuner._linux import adopt_orphans, bind, bind_memory, die_with_parent, kill_descendants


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


def _keep(spec: dict[str, Any]) -> None:
    wake, wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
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
    index_of = {process.pid: index for index, process in enumerate(processes)}
    while 0 not in select.select([0, wake], [], [])[0]:
        os.read(wake, 4096)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                if ended[0] in index_of:
                    _report(
                        event="exit",
                        instance=index_of[ended[0]],
                        code=os.waitstatus_to_exitcode(ended[1]),
                        seconds=time.monotonic() - started_at,
                        peak=ended[2].ru_maxrss * 1024,
                    )


def main() -> None:
    adopt_orphans()
    try:
        _keep(json.loads(sys.stdin.buffer.readline()))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        kill_descendants()
