"""Notices where a program sets its own thread count, and can hold another count in its place."""

from __future__ import annotations

import functools
import multiprocessing
import os
import sys

import torch

# torch and tune lower the count for a while, or in a DataLoader's worker, and must be obeyed.
_OBEYED = ("torch.", "tuner.")


class OwnThreads:
    def __init__(self, held: int | None) -> None:
        # The program's latest call, with its place.
        self.line: str | None = None
        self._held, self._set = held, torch.set_num_threads

        @functools.wraps(self._set)
        def set_num_threads(threads: int) -> None:
            caller = sys._getframe(1)
            if str(caller.f_globals.get("__name__")).startswith(_OBEYED):
                return self._set(threads)
            place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
            self.line = f"torch.set_num_threads({threads}) at {place}"
            return self._ask_for(threads)

        torch.set_num_threads = set_num_threads  # type: ignore[assignment]
        if held:
            self._ask_for(torch.get_num_threads())
            os.register_at_fork(after_in_child=self._let_go)

    def _ask_for(self, threads: int) -> None:
        self._asked = threads
        self._set(self._held if self._held and not _is_a_worker() else threads)

    def _let_go(self) -> None:
        """A program may keep to one thread so that its forks do not hang, as they would in GNU's OpenMP with more."""
        self._held = None
        self._set(self._asked)


def _is_a_worker() -> bool:
    """A pool's process has only its share of the cores. One that was spawned imports before it has a parent."""
    return multiprocessing.parent_process() is not None or hasattr(multiprocessing.current_process(), "_inheriting")
