"""Keeps the file that TUNE_STATUS names current, so that production can see whether the fast path runs."""

from __future__ import annotations

import atexit
import functools
import json
import multiprocessing.util
import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner._runtime.options import STATUS

FAST, PARTLY_FAST, PREPARING, ORIGINAL = "fast", "partly fast", "preparing", "original"
_PAUSE_SECONDS = 1.0
# A program that makes a model for each request must not fill the disk.
_MOST_MODELS = 64


@dataclass(eq=False)
class ModelStatus:
    name: str
    state: str = PREPARING
    reason: str | None = "it has not finished a call yet"

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "state": self.state, **({"reason": self.reason} if self.reason else {})}


class Status:
    """Of this process. Without the variable it writes nothing."""

    def __init__(self) -> None:
        name = os.environ.get(STATUS)
        # The program may change its folder later.
        self._name = os.path.abspath(name) if name else None
        self._models: list[ModelStatus] = []
        self._start_anew()
        os.register_at_fork(after_in_child=self._start_anew)

    def _start_anew(self) -> None:
        self._fast_seconds = self._all_seconds = 0.0
        self._audits, self._written_at = 0, -_PAUSE_SECONDS
        self._lock, self._is_due, self._has_begun, self._has_failed = threading.Lock(), False, False, False

    def add(self, model: ModelStatus) -> None:
        self._models = [*self._models, model][-_MOST_MODELS:]
        self.note()

    def note(self, seconds: float = 0.0, fast_seconds: float = 0.0, *, was_audited: bool = False) -> None:
        """Of a call that has ended, or just that a model's state has changed. Another thread does the writing."""
        if self._name is None:
            return
        self._all_seconds += seconds
        self._fast_seconds += fast_seconds
        self._audits += was_audited
        if not self._has_begun:
            self._has_begun = True
            atexit.register(self._write_at_exit, os.getpid())
            # A child of multiprocessing runs these, and no atexit handlers.
            multiprocessing.util.Finalize(None, self._write_at_exit, (os.getpid(),), exitpriority=0)
        if not self._is_due:
            self._is_due = True
            timer = threading.Timer(self._written_at + _PAUSE_SECONDS - time.monotonic(), self._write)
            timer.daemon = True
            try:
                timer.start()
            # No thread starts once the interpreter is exiting.
            except RuntimeError:
                self._write()

    def _write_at_exit(self, process: int) -> None:
        if process == os.getpid():
            self._write()

    def _write(self) -> None:
        with self._lock:
            if not self._is_due:
                return
            self._written_at, self._is_due = time.monotonic(), False
            document = {
                "fast_share": self._fast_seconds / self._all_seconds if self._all_seconds else 0.0,
                "audits": self._audits,
                "models": [model.as_json() for model in self._models],
            }
            file = Path(str(self._name).replace("{pid}", str(os.getpid())))
            draft = Path(f"{file}.{os.getpid()}.tmp")
            try:
                draft.write_text(json.dumps(document) + "\n")
                draft.replace(file)
            except OSError as error:
                if not self._has_failed:
                    self._has_failed = True
                    print(f"tune: {STATUS} cannot be written to {file}: {error.strerror}.", file=sys.stderr)


@functools.cache
def status() -> Status:
    return Status()
