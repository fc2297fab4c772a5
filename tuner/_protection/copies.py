"""In a private view, looks at each existing file that a trial opens for writing, since that copies the file."""

import errno
import os
import shutil
import stat

from tuner._protection import kept
from tuner._protection.file_calls import file_call, writes_to_existing_files
from tuner._protection.messages import Copied, NoRoom, Privacy
from tuner._protection.seccomp import LET_THROUGH, Held
from tuner._protection.watcher import Watcher

# Copying less than this takes no time or room worth a word.
_NOTICEABLE_BYTES = 64 << 20


class Copies:
    """It judges from within the view."""

    def __init__(self, privacy: Privacy, originals: kept.Originals, real_root: int, watcher: Watcher) -> None:
        self._privacy, self._originals, self._real_root, self._watcher = privacy, originals, real_root, watcher
        # Emptying a file copies nothing, and matters only if another launch has the same one.
        self.calls = writes_to_existing_files(with_emptying=bool(originals))
        self._opened: set[str] = set()

    def judge(self, held: Held) -> int:
        call = file_call(held)
        path = call.paths[0]
        try:
            seen = os.stat(path)
        except OSError:
            return LET_THROUGH
        if not stat.S_ISREG(seen.st_mode) or any(kept.is_within(path, each) for each in self._privacy.shared):
            return LET_THROUGH
        is_linked, is_emptied = self._originals.has(seen), bool(call.flags & os.O_TRUNC)
        if seen.st_size >= _NOTICEABLE_BYTES and path not in self._opened:
            if not is_emptied and (is_linked or self._is_real(path, seen)):
                free = shutil.disk_usage(path).free
                if seen.st_size * self._privacy.most_at_once > free:
                    self._watcher.report(NoRoom(path, seen.st_size, free))
                    return errno.ENOSPC
                self._watcher.report(Copied(path, seen.st_size))
            self._opened.add(path)
        if is_linked:
            kept.separate(path, is_emptied=is_emptied)
        return LET_THROUGH

    def _is_real(self, path: str, seen: os.stat_result) -> bool:
        """Whether the view still shows the real file, and can be written there."""
        try:
            real = os.stat(path.lstrip("/"), dir_fd=self._real_root)
        except OSError:
            return False
        return real.st_mtime_ns == seen.st_mtime_ns and os.access(path, os.W_OK)
