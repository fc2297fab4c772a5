"""The supervisor's loop: it has each held call judged, and tells the controller what was refused."""

import contextlib
import errno
import select
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from tuner._protection import seccomp
from tuner._protection.messages import Refused
from tuner._runtime.base.messages import Message

# More would tell a user nothing new, and could fill the pipe to the controller.
_MOST_REPORTED = 20
# A program that still asks after this long is retrying.
_RETRYING_SECONDS = 15.0


class Judge(Protocol):
    @property
    def calls(self) -> Mapping[str, seccomp.When | None]: ...

    def judge(self, held: seccomp.Held) -> int:
        """One of the verdicts of `seccomp`."""


class Watcher:
    def __init__(self, report: Callable[[Message], None]) -> None:
        self.report = report
        self.judges: list[Judge] = []
        self._poll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        # When each was first refused, until it has been reported as retried.
        self._refused: dict[Refused, float] = {}

    def hold_calls(self) -> None:
        """In the thread that will start the instances, which must not be the one that runs the loop."""
        if self.judges:
            listener = seccomp.hold({name: when for judge in self.judges for name, when in judge.calls.items()})
            self.watch(listener, lambda: self._judge_next(listener))

    def watch(self, descriptor: int, on_readable: Callable[[], None]) -> None:
        self._handlers[descriptor] = on_readable
        self._poll.register(descriptor, select.EPOLLIN)

    def forget(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)

    def run_until_closed(self, pipe: int) -> None:
        self._poll.register(pipe, select.EPOLLHUP)
        while True:
            for descriptor, event in self._poll.poll():
                if descriptor == pipe:
                    return
                if event & select.EPOLLIN:
                    self._handlers[descriptor]()
                else:
                    self.forget(descriptor)

    def refuse_address(self, address: str) -> None:
        self._refuse(Refused(address, is_file=False))

    def refuse_file(self, path: str) -> None:
        self._refuse(Refused(path, is_file=True))

    def _refuse(self, refusal: Refused) -> None:
        now = time.monotonic()
        if refusal not in self._refused and len(self._refused) < _MOST_REPORTED:
            self._refused[refusal] = now
            self.report(refusal)
        elif now - self._refused.get(refusal, now) > _RETRYING_SECONDS:
            self._refused[refusal] = float("inf")
            self.report(Refused(refusal.what, refusal.is_file, is_retried=True))

    def _judge_next(self, listener: int) -> None:
        # The caller may be interrupted or killed at any time.
        with contextlib.suppress(FileNotFoundError, InterruptedError):
            held = seccomp.receive(listener)
            held.answer(self._verdict(held))

    def _verdict(self, held: seccomp.Held) -> int:
        """What cannot be judged is refused."""
        try:
            for judge in self.judges:
                if held.name in judge.calls and (verdict := judge.judge(held)) != seccomp.LET_THROUGH:
                    return verdict
        except FileNotFoundError:
            return errno.EBADF
        except OSError as error:
            return error.errno or errno.EIO
        except Exception:
            return errno.EINVAL
        return seccomp.LET_THROUGH
