"""A private view of all files: it looks like the real ones, and whatever is changed in it is thrown away.

An overlay cannot span mounts. So each folder that has a mount below it is rebuilt by hand, and each of its other
subfolders gets an overlay of its own.
"""

import contextlib
import errno
import os
import shutil
import stat
import tempfile

from tuner._measure.files import kept, mounts
from tuner._measure.process.protocol import Privacy

# They hold no files of the user's.
_THE_KERNELS = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"
# A larger file that no overlay can cover is shown read-only, since it would be copied for every trial.
_MOST_COPIED_BYTES = 256 << 20


def why_impossible() -> str | None:
    """Tried in a child, since a process cannot leave a namespace that it has only half set up."""
    scratch = tempfile.mkdtemp("", "tune-")
    if not (child := os.fork()):
        code = errno.EPERM
        try:
            in_user_namespace = mounts.enter_namespace()
            mounts.tmpfs(scratch)
            folders = [tempfile.mkdtemp(dir=scratch) for _ in range(4)]
            mounts.overlay(*folders, in_user_namespace=in_user_namespace)
            os.chroot(folders[-1])
            code = 0
        except OSError as error:
            code = error.errno or code
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.rmdir(scratch)
    return os.strerror(code if code > 0 else errno.EPERM) if code else None


class View:
    def __init__(self, privacy: Privacy) -> None:
        self._privacy, self._in_user_namespace = privacy, mounts.enter_namespace()
        self._mounts = mounts.mounted()
        self._kept = list(kept.files_in(privacy.kept))
        self._scratch = tempfile.mkdtemp("", "tune-view-")
        self._root, self._memory, self._disk = (f"{self._scratch}/{name}" for name in ("root", "memory", "disk"))
        # For each real folder, the one that holds what has been written in its place.
        self._uppers: dict[str, str] = {}
        self._layers = 0

    def build(self) -> None:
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
                self._cover(folder)
        self._restore_kept("/", self._uppers["/"])
        for path in (*self._privacy.shared, *_listening_sockets()):
            with contextlib.suppress(OSError):
                mounts.bind(path, self._root + os.path.realpath(path))

    def enter(self) -> None:
        """In an instance, between its fork and its exec."""
        folder = os.getcwd()
        os.chroot(self._root)
        os.chdir(folder)

    def close(self) -> None:
        for folder, upper in self._uppers.items() if self._privacy.keeps_new_files else ():
            for path in kept.files_in(upper) if folder != _SHARED_MEMORY else ():
                if not os.path.lexists(real := folder.rstrip("/") + path):
                    with contextlib.suppress(OSError):
                        kept.link(upper + path, self._privacy.kept + real)
        for folder in (self._root, self._memory):
            with contextlib.suppress(OSError):
                mounts.detach(folder)
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        shutil.rmtree(self._disk, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(self._scratch)

    def _has_mounts_below(self, folder: str) -> bool:
        return any(path != folder and kept.is_within(path, folder) for path in self._mounts)

    def _mount_of(self, path: str) -> mounts.Mount | None:
        return self._mounts.get(max((each for each in self._mounts if kept.is_within(path, each)), key=len, default=""))

    def _lies_below_others(self, folder: str) -> bool:
        """In a user namespace, an overlay cannot write below a folder of another user's or another group's."""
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
            # What vanishes or cannot be shown is left out, which harms nothing.
            with contextlib.suppress(OSError):
                self._show(path)

    def _show(self, path: str) -> None:
        target, mount = self._root + path, self._mount_of(path)
        if path == self._scratch or (mount and mount.filesystem == "autofs"):
            # Nothing mounted on demand may appear in the view unprotected.
            return os.mkdir(target)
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
        elif mount and mount.is_read_only:
            mounts.bind_read_only(path, target)
        else:
            self._cover(path)
        return None

    def _show_file(self, path: str, seen: os.stat_result) -> None:
        target, is_regular = self._root + path, stat.S_ISREG(seen.st_mode)
        if is_regular and seen.st_size <= _MOST_COPIED_BYTES and os.access(path, os.R_OK | os.W_OK):
            shutil.copy2(path, target)
        else:
            open(target, "x").close()
            (mounts.bind_read_only if is_regular else mounts.bind)(path, target)

    def _cover(self, folder: str, places: tuple[str, ...] = ()) -> None:
        """The changes go to disk, or to memory where that disk cannot hold an overlay's upper layer."""
        for place in places or (self._disk, self._memory):
            self._layers += 1
            upper, work = (f"{place}/{self._layers}-{name}" for name in ("upper", "work"))
            os.mkdir(work)
            os.mkdir(upper)
            os.chmod(upper, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)
            self._restore_kept(folder, upper)
            with contextlib.suppress(OSError):
                mounts.overlay(folder, upper, work, self._root + folder, in_user_namespace=self._in_user_namespace)
                self._uppers[folder] = upper
                return
        mounts.bind_read_only(folder, self._root + folder)

    def _restore_kept(self, folder: str, upper: str) -> None:
        others = [each for each in self._uppers if each != "/"] if folder == "/" else []
        for path in self._kept:
            is_here = kept.is_within(path, folder) and not any(kept.is_within(path, each) for each in others)
            if is_here and not os.path.lexists(path):
                with contextlib.suppress(OSError):
                    kept.link(self._privacy.kept + path, upper + path[len(folder.rstrip("/")) :])


def _listening_sockets() -> set[str]:
    """An overlay shows a socket's name, but nothing answers there."""
    with contextlib.suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as table:
        paths = {fields[7].rstrip("\n") for line in table if len(fields := line.split(None, 7)) == 8}
        return {path for path in paths if path.startswith("/") and os.path.exists(path)}
    return set()
