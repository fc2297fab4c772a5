"""A private view of all files: it looks like the real ones, and whatever is changed in it is thrown away.

An overlay cannot span mounts. So each folder that has a mount below it is rebuilt by hand, and each of its other
subfolders gets an overlay of its own. A folder that can have none is shown as it is, under a `Lookout`.
"""

import contextlib
import errno
import glob
import os
import shutil
import stat
import tempfile
from dataclasses import replace

from tuner._protection import filesystems, kept, mounts
from tuner._protection.copies import Copies
from tuner._protection.lookout import Lookout
from tuner._protection.messages import Privacy
from tuner._protection.sockets import unix_sockets
from tuner._protection.watcher import Watcher

# They hold no files of the user's.
_THE_KERNELS = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"
# A larger file that no overlay can cover is shown read-only, since it would be copied for every trial.
_MOST_COPIED_BYTES = 256 << 20
# What has vanished, or is closed to the user, is as missing in the view as it is outside.
_OUT_OF_REACH = (errno.ENOENT, errno.EACCES, errno.ESTALE, errno.ENOTCONN, errno.ENOTDIR, errno.ENAMETOOLONG)
_FULL = (errno.ENOSPC, errno.EDQUOT)


class View:
    def __init__(self, privacy: Privacy, watcher: Watcher, reaches_sockets: bool) -> None:
        self._privacy, self._watcher, self._reaches_sockets = privacy, watcher, reaches_sockets
        self._in_user_namespace = mounts.enter_namespace()
        self._mounts, self._real_root = mounts.mounted(), os.open("/", os.O_PATH)
        self._kept = list(kept.files_in(privacy.kept))
        self._scratch = tempfile.mkdtemp("", "view-", os.path.dirname(privacy.kept))
        self._root, self._memory, self._disk = (f"{self._scratch}/{name}" for name in ("root", "memory", "disk"))
        # For each real folder, the one that holds what has been written in its place.
        self._uppers: dict[str, str] = {}
        self._layers = 0
        # The folders that have no overlay, each with a name for its mount.
        self.uncovered: dict[str, str] = {}
        self._lookout: Lookout | None = None

    def build(self) -> None:
        """Builds the view and enters it, so that paths mean to this process what they mean to the instances."""
        for folder in (self._root, self._memory, self._disk, f"{self._disk}/rebuilt"):
            os.mkdir(folder)
        mounts.tmpfs(self._memory)
        # The mounts hang below this second name only, so that deleting the first can never reach a real file.
        mounts.bind(f"{self._disk}/rebuilt", self._root)
        self._uppers["/"] = f"{self._disk}/rebuilt"
        self._rebuild("/")
        if os.path.isdir(_SHARED_MEMORY) and not os.path.islink(_SHARED_MEMORY):
            self._cover(_SHARED_MEMORY, (self._memory,))
        for folder in sorted(set(map(os.path.realpath, self._privacy.written))) if self._in_user_namespace else ():
            if os.path.isdir(folder) and not self._has_mounts_below(folder) and self._lies_below_others(folder):
                self._overlay(folder, (self._disk, self._memory))
        self._restore_kept("/", self._uppers["/"])
        for path in (*self._privacy.shared, *(_listening_sockets() if self._reaches_sockets else ())):
            with contextlib.suppress(OSError):
                mounts.bind(path, self._root + os.path.realpath(path))
        if self._privacy.can_hold_calls:
            self._add_judges()
        os.chroot(self._root)
        os.chdir("/")

    def close(self) -> None:
        os.fchdir(self._real_root)
        os.chroot(".")
        if self._lookout:
            self._lookout.close()
        for folder, upper in self._uppers.items() if self._privacy.keeps != "nothing" else ():
            for path in kept.files_in(upper):
                real = folder.rstrip("/") + path
                if kept.is_wanted(real, self._privacy.keeps) and not os.path.lexists(real):
                    kept.add(upper + path, self._privacy.kept, real)
        for folder in (self._root, self._memory):
            with contextlib.suppress(OSError):
                mounts.detach(folder)
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        kept.remove_tree(self._disk)
        with contextlib.suppress(OSError):
            os.rmdir(self._scratch)

    def _add_judges(self) -> None:
        never_copied = replace(self._privacy, shared=[*self._privacy.shared, *self.uncovered])
        originals = kept.Originals(self._privacy.kept)
        self._watcher.judges.append(Copies(never_copied, originals, self._real_root, self._watcher))
        # It comes last, since the last judge of a call says when that is held, and it needs more of them.
        if self.uncovered:
            self._lookout = Lookout(self._privacy, self._watcher, self.uncovered)
            self._lookout.build()

    def _has_mounts_below(self, folder: str) -> bool:
        return any(path != folder and kept.is_within(path, folder) for path in self._mounts)

    def _lies_below_others(self, folder: str) -> bool:
        """In a user namespace, an overlay cannot write below a folder of another user's or another group's."""
        if any(kept.is_within(folder, each) for each in self.uncovered):
            return False
        while folder not in self._uppers:
            seen = os.stat(folder)
            if (seen.st_uid, seen.st_gid) != (os.geteuid(), os.getegid()):
                return True
            folder = os.path.dirname(folder)
        return False

    def _rebuild(self, folder: str) -> None:
        try:
            names = set(os.listdir(folder))
        except OSError:
            names = set()
        # A folder may be entered and not listed, as /home often is.
        known = [*self._mounts, *map(os.path.realpath, self._privacy.written)]
        names |= {os.path.relpath(path, folder).split("/")[0] for path in known if kept.is_within(path, folder)}
        for path in (os.path.join(folder, name) for name in sorted(names - {"."})):
            try:
                self._show(path)
            except OSError as error:
                if error.errno not in _OUT_OF_REACH:
                    raise OSError(
                        error.errno, error.strerror, (error.filename or path).removeprefix(self._root)
                    ) from None

    def _show(self, path: str) -> None:
        target, mount = self._root + path, mounts.mount_of(path, self._mounts)
        # What is mounted on demand later could not be covered, so only what is mounted now is shown.
        if path == os.path.dirname(self._privacy.kept) or mount.filesystem == "autofs":
            os.mkdir(target)
            return self._rebuild(path) if self._has_mounts_below(path) and mount.filesystem == "autofs" else None
        seen = os.lstat(path)
        if stat.S_ISLNK(seen.st_mode):
            return os.symlink(os.readlink(path), target)
        if not stat.S_ISDIR(seen.st_mode):
            return self._show_file(path, seen)
        os.mkdir(target)
        os.chmod(target, stat.S_IMODE(seen.st_mode) | stat.S_IRWXU)
        if path in _THE_KERNELS:
            mounts.bind(path, target)
        elif self._has_mounts_below(path):
            self._rebuild(path)
        elif mount.is_read_only:
            mounts.bind_read_only(path, target)
        else:
            self._cover(path, (self._disk, self._memory))
        return None

    def _show_file(self, path: str, seen: os.stat_result) -> None:
        target, is_regular = self._root + path, stat.S_ISREG(seen.st_mode)
        if is_regular and seen.st_size <= _MOST_COPIED_BYTES and os.access(path, os.R_OK | os.W_OK):
            shutil.copy2(path, target)
        elif stat.S_ISFIFO(seen.st_mode):
            os.mkfifo(target, stat.S_IMODE(seen.st_mode))
        else:
            open(target, "x").close()
            (mounts.bind_read_only if is_regular else mounts.bind)(path, target)

    def _cover(self, folder: str, places: tuple[str, ...]) -> None:
        if self._overlay(folder, places):
            return
        filesystem = self._filesystem_of(folder)
        is_the_users = os.access(folder, os.X_OK) and not filesystems.is_the_systems(folder, filesystem)
        is_watched = is_the_users and self._privacy.can_hold_calls
        (mounts.bind_alone if is_watched else mounts.bind_read_only)(folder, self._root + folder)
        if is_the_users:
            self.uncovered[folder] = f"{mounts.mount_point_of(folder, self._mounts) or '/'} ({filesystem or 'unknown'})"

    def _filesystem_of(self, path: str) -> str:
        return "tmpfs" if path == self._memory else mounts.mount_of(path, self._mounts).filesystem

    def _overlay(self, folder: str, places: tuple[str, ...]) -> bool:
        """The changes go to the first of `places` that can hold an upper layer. False if there is no overlay."""
        if self._filesystem_of(folder) not in filesystems.LOWER:
            return False
        for place in (each for each in places if self._filesystem_of(each) in filesystems.UPPER):
            self._layers += 1
            upper, work = (f"{place}/{self._layers}-{name}" for name in ("upper", "work"))
            os.mkdir(work)
            os.mkdir(upper)
            os.chmod(upper, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)
            self._restore_kept(folder, upper)
            try:
                mounts.overlay(folder, upper, work, self._root + folder, in_user_namespace=self._in_user_namespace)
            except OSError as error:
                if error.errno in _FULL:
                    raise
            else:
                self._uppers[folder] = upper
                return True
        return False

    def _restore_kept(self, folder: str, upper: str) -> None:
        others = [each for each in (*self._uppers, *self.uncovered) if each != "/"] if folder == "/" else []
        for path in self._kept:
            is_here = kept.is_within(path, folder) and not any(kept.is_within(path, each) for each in others)
            if is_here and not os.path.lexists(path):
                source, target = self._privacy.kept + path, upper + path[len(folder.rstrip("/")) :]
                kept.restore(source, target, may_link=self._privacy.can_hold_calls)


def _listening_sockets() -> set[str]:
    """An overlay shows a socket's name, but nothing answers there.

    The kernel lists a name as it was given, so a relative one may lie in the working folder of any process.
    """
    names = {name for name, _ in unix_sockets() if not name.startswith("@")}
    folders = ["/"] if all(map(os.path.isabs, names)) else ["/", *glob.glob("/proc/[0-9]*/cwd")]
    found = set()
    for path in {os.path.join(folder, name) for folder in folders for name in names}:
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.stat(path).st_mode):
                found.add(os.path.realpath(path))
    return found
