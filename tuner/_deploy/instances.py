"""Runs several instances of a deployment as one program."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence

from tuner._core.errors import TuneError
from tuner._runtime.base.linux import (
    adopt_orphans,
    bind,
    bind_memory,
    die_with_parent,
    kill_descendants,
    signal_at_parents_end,
)
from tuner._space.environment import overlay
from tuner._space.plan import Instance

_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}
_GRACE_SECONDS = 5.0
UNBOUND = "memory binding is denied here: the CPUs are pinned, but memory is unbound."


class CannotStart(TuneError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"{program} cannot be started: {error.strerror}.")
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126


def supervise(
    argv: list[str], instances: Sequence[Instance], shared: dict[str, str], warn: Callable[[str], None]
) -> int:
    """Runs the instances below a keeper. Whichever of the two is killed, the other ends all that they started."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    launcher = os.getpid()
    adopt_orphans()
    sys.stderr.flush()
    try:
        if keeper := os.fork():
            return _wait([keeper], None, lambda text: None)
        # A signal to the launcher's group, even SIGKILL, must not reach the keeper.
        os.setsid()
        # Like any SIGCHLD, this wakes it up, and it then finds that it has another parent.
        signal_at_parents_end(signal.SIGCHLD)
        adopt_orphans()
        # A Popen that is dropped would take its process's exit status with it.
        processes = _start(argv, instances, shared, warn, mask)
        return _wait([process.pid for process in processes], launcher, warn)
    finally:
        kill_descendants()


def _start(
    argv: list[str],
    instances: Sequence[Instance],
    shared: dict[str, str],
    warn: Callable[[str], None],
    mask: Iterable[int],
) -> "list[subprocess.Popen[bytes]]":
    def in_child() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    own_cpus, processes, bound = os.sched_getaffinity(0), [], True
    try:
        for index, instance in enumerate(instances):
            bound &= bind(instance.cpus, instance.numa_node)
            env, stdin = overlay(shared, instance.env), subprocess.DEVNULL if index else None
            # Its own session, so that a terminal's Ctrl-C reaches it once, through us.
            processes.append(subprocess.Popen(argv, env=env, stdin=stdin, start_new_session=True, preexec_fn=in_child))
            if instance.numa_node is not None:
                bind_memory(None)
        os.sched_setaffinity(0, own_cpus)
        if not bound:
            warn(UNBOUND)
        return processes
    except OSError as error:
        raise CannotStart(argv[0], error) from error


def _wait(pids: list[int], launcher: int | None, warn: Callable[[str], None]) -> int:
    """The code of the first instance that fails. The others are then told to stop, and given a moment to."""
    running, code, give_up, told = set(pids), 0, None, False
    while running and launcher in (None, os.getppid()):
        received = (
            signal.sigwaitinfo(_AWAITED)
            if give_up is None
            else signal.sigtimedwait(_AWAITED, max(0, give_up - time.monotonic()))
        )
        if received is None:
            break
        if received.si_signo != signal.SIGCHLD:
            _send(running, received.si_signo)
            told = told or received.si_signo in (signal.SIGINT, signal.SIGTERM)
        while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in running:
                running.remove(ended[0])
                status = os.waitstatus_to_exitcode(ended[1])
                if status and not (code or told):
                    how = f"was killed by signal {-status}" if status < 0 else f"exited with code {status}"
                    warn(f"instance {pids.index(ended[0])} of {len(pids)} {how}, so the others are stopped.")
                code = code or (128 - status if status < 0 else status)
        # After a forwarded request to stop, the sender decides how long they may take.
        if code and give_up is None and not told:
            _send(running, signal.SIGTERM)
            give_up = time.monotonic() + _GRACE_SECONDS
    return code


def _send(groups: set[int], number: int) -> None:
    for group in groups:
        try:
            os.killpg(group, number)
        # A keeper that has just been forked has no group yet.
        except ProcessLookupError:
            os.kill(group, number)
