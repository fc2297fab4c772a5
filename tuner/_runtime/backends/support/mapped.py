"""A file of weights that a runtime reads from memory, without the parts that it has copied staying there too."""

from __future__ import annotations

import contextlib
import mmap
import threading
from collections.abc import Iterator
from pathlib import Path

# A runtime copies some tens of megabytes in this time.
_RELEASE_SECONDS = 0.01


class Mapped:
    def __init__(self, file: Path) -> None:
        with file.open("rb") as opened:
            # OpenVINO takes only memory that could be written to, though it never does so.
            self.memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)

    @contextlib.contextmanager
    def being_copied(self) -> Iterator[None]:
        """Meanwhile its pages are given back as soon as they are read. Any that are needed again come from the file."""
        done = threading.Event()

        def release() -> None:
            is_last = False
            while not is_last:
                is_last = done.wait(_RELEASE_SECONDS)
                self.memory.madvise(mmap.MADV_DONTNEED)

        thread = threading.Thread(target=release, name="tune", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
