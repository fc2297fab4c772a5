"""Where there can be no private view: stops a trial before it changes a file that exists, and removes those it made."""

import contextlib
import errno
import os
import re
import select
import shutil
import socket
import stat
import threading
from collections.abc import Callable

from tuner._measure.files import kept, syscalls
from tuner._measure.process.protocol import Privacy

_NOT_FILES = ("/proc/", "/sys/", "/dev/std")
# Within a cache, what merely reading a model or compiling one writes to.
_BOOKKEEPING = re.compile(r"\.lock$|/torchinductor_|/(models|datasets)--[^/]+/(refs|\.no_exist)/")


class Lookout:
    def __init__(self, privacy: Privacy, on_change: Callable[[str], None]) -> None:
        """`on_change` is told what a trial is about to change. That call is never let through."""
        self._privacy, self._on_change = privacy, on_change
        self._made: set[str] = set()
        self._ours, self._theirs = socket.socketpair()

    def build(self) -> None:
        for path in kept.files_in(self._privacy.kept):
            top = path
            while not os.path.lexists(os.path.dirname(top)):
                top = os.path.dirname(top)
            if not os.path.lexists(path):
                self._made.add(top)
                kept.link(self._privacy.kept + path, path)
        threading.Thread(target=self._watch, daemon=True).start()

    def enter(self) -> None:
        """In an instance, between its fork and its exec."""
        listener = syscalls.hold_changes()
        socket.send_fds(self._theirs, [b"."], [listener])
        os.close(listener)

    def close(self) -> None:
        for top in sorted(self._made):
            is_folder = os.path.isdir(top) and not os.path.islink(top)
            paths = [top + path for path in kept.files_in(top)] if is_folder else [top]
            for path in paths if self._privacy.keeps_new_files and not top.startswith("/dev/") else ():
                with contextlib.suppress(OSError):
                    kept.link(path, self._privacy.kept + path)
            with contextlib.suppress(OSError):
                shutil.rmtree(top) if is_folder else os.unlink(top)

    def _watch(self) -> None:
        poll = select.poll()
        poll.register(self._ours, select.POLLIN)
        while True:
            for descriptor, event in poll.poll():
                if descriptor == self._ours.fileno():
                    poll.register(socket.recv_fds(self._ours, 1, 1)[1][0], select.POLLIN)
                elif event & select.POLLIN:
                    self._judge_next(descriptor)
                else:
                    poll.unregister(descriptor)

    def _judge_next(self, listener: int) -> None:
        try:
            held = syscalls.receive(listener)
            if (error := self._verdict(held)) is not None:
                syscalls.answer(listener, held, error)
        except (FileNotFoundError, ProcessLookupError):
            return
        except OSError as error:
            self._on_change(f"a file whose name could not be read ({error.strerror})")

    def _verdict(self, held: syscalls.Held) -> int | None:
        """0 lets the call through, an error number fails it, and None holds it for ever."""
        paths = [path for path in held.paths if not self._is_free(path)]
        existing = [path for path in paths if os.path.lexists(path)]
        fails_if_it_exists = held.effect == "make" or (held.effect == "open" and held.flags & os.O_EXCL)
        for path in () if fails_if_it_exists else existing:
            # A device, a pipe, or a nameless file in a folder.
            if held.effect == "open" and not stat.S_ISREG(os.lstat(path).st_mode):
                continue
            # Python goes on without renewing its bytecode.
            if "/__pycache__/" in path:
                return errno.EACCES
            self._on_change(path)
            return None
        creates = held.effect in ("make", "move") or (held.effect == "open" and held.flags & os.O_CREAT)
        if creates and paths and paths[-1] == held.paths[-1] and paths[-1] not in existing:
            self._made.add(paths[-1])
        return 0

    def _is_free(self, path: str) -> bool:
        """Whether the trial may do with it as it likes."""
        if path.startswith(_NOT_FILES) or any(kept.is_within(path, each) for each in self._privacy.shared):
            return True
        if kept.is_cache(path) and _BOOKKEEPING.search(path):
            return True
        while path != "/" and path not in self._made:
            path = os.path.dirname(path) or "/"
        return path != "/"
