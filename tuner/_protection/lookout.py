"""Where there can be no private view: a trial may change only the files that it makes, and those are removed."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Collection

from tuner._protection import kept
from tuner._protection.file_calls import EVERY_CHANGE, FileCall, file_call
from tuner._protection.made import Made
from tuner._protection.messages import Left, MustBeAlone, Privacy
from tuner._protection.seccomp import LET_THROUGH, Held
from tuner._protection.watcher import Watcher

_NOT_FILES = ("/proc/", "/sys/", "/dev/std")
# Within a cache, what merely reading a model or compiling one writes to.
_BOOKKEEPING = re.compile(r"\.lock$|/torchinductor_|/(models|datasets)--[^/]+/(refs|\.no_exist)/")
_MOST_LISTED = 100


class Lookout:
    calls = EVERY_CHANGE

    def __init__(self, privacy: Privacy, watcher: Watcher, folders: Collection[str] = ("/",)) -> None:
        """It looks after the files in `folders`."""
        self._privacy, self._watcher, self._folders = privacy, watcher, folders
        self._made, self._originals = Made(), kept.Originals(privacy.kept)

    def build(self) -> None:
        self._watcher.judges.append(self)
        self._watcher.watch(self._made.events, self._made.read_events)
        for path in kept.files_in(self._privacy.kept):
            if not self._is_free(path) and not os.path.lexists(path):
                self._restore(path)

    def close(self) -> None:
        for path in self._made.own_files():
            if kept.is_wanted(path, self._privacy.keeps):
                kept.add(path, self._privacy.kept, path)
        if left := self._made.remove_all():
            self._watcher.report(Left(left[:_MOST_LISTED], len(left)))

    def judge(self, held: Held) -> int:
        self._made.read_events()
        call = file_call(held)
        if not call.paths or (_makes_only(call) and os.path.lexists(call.paths[-1])):
            return LET_THROUGH
        for path in call.paths:
            if self._is_anothers(path, call):
                self._watcher.refuse_file(path)
                return errno.EACCES
        if self._is_free(call.paths[-1]):
            return LET_THROUGH
        if self._privacy.most_at_once > 1 and _makes_a_file(call):
            self._watcher.report(MustBeAlone(call.paths[-1]))
            return errno.EACCES
        self._note(call)
        return LET_THROUGH

    def _restore(self, path: str) -> None:
        missing = [path]
        while not os.path.lexists(parent := os.path.dirname(missing[0])):
            missing.insert(0, parent)
        for folder in missing[:-1]:
            self._made.expect_new(folder)
            os.mkdir(folder)
        self._made.expect_new(path)
        if kept.restore(self._privacy.kept + path, path):
            self._made.expect_write(path)
        self._made.read_events()

    def _is_free(self, path: str) -> bool:
        """Whether a trial may do there as it likes."""
        if path.startswith(_NOT_FILES) or any(kept.is_within(path, each) for each in self._privacy.shared):
            return True
        return not any(kept.is_within(path, each) for each in self._folders)

    def _is_anothers(self, path: str, call: FileCall) -> bool:
        if self._is_free(path) or self._made.has(path) or (kept.is_cache(path) and _BOOKKEEPING.search(path)):
            return False
        with contextlib.suppress(OSError):
            mode = os.lstat(path).st_mode
            # A device, or a nameless file in a folder, holds nothing that could be lost.
            return not (call.effect == "open" and (stat.S_ISCHR(mode) or stat.S_ISDIR(mode)))
        return False

    def _note(self, call: FileCall) -> None:
        made, source, path = self._made, call.paths[0], call.paths[-1]
        is_new = not os.path.lexists(path)
        if call.effect == "move" and made.has(source) and (is_new or made.has(path)):
            made.expect_move(source, path)
        elif _makes_a_file(call):
            made.expect_new(path)
        if not made.has(path):
            return
        if call.effect == "change":
            made.expect_change(path)
        if call.effect == "open" and call.flags & (os.O_WRONLY | os.O_RDWR) and not os.path.isdir(path):
            if not is_new and self._originals.has(os.stat(path)):
                made.expect_replacement(path)
                kept.separate(path, is_emptied=bool(call.flags & os.O_TRUNC))
            made.expect_write(path)


def _makes_a_file(call: FileCall) -> bool:
    may_make = call.effect in ("make", "link") or bool(call.flags & os.O_CREAT)
    return may_make and not os.path.lexists(call.paths[-1])


def _makes_only(call: FileCall) -> bool:
    """Whether the call fails by itself if its file exists."""
    return call.effect in ("make", "link") or bool(call.flags & os.O_CREAT and call.flags & os.O_EXCL)
