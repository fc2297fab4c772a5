"""The new files of a program's earlier runs that later runs start with, so that nothing is downloaded twice.

They lie in one folder, each under its full path.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Literal

Keeps = Literal["nothing", "caches", "all"]

_CACHE = re.compile(r"/(\.cache|__pycache__|torchinductor_[^/]*|\.torch|\.triton|\.keras|nltk_data)(/|$)")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR")
_LEAST_LINKED_BYTES = 1 << 20
# Python replaces these files, and never writes to one.
_BYTECODE = ".pyc"


def is_cache(path: str) -> bool:
    folders = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    return bool(_CACHE.search(path)) or any(is_within(path, os.path.realpath(folder)) for folder in folders)


def is_wanted(path: str, keeps: Keeps) -> bool:
    return not path.startswith("/dev/") and (keeps == "all" or (keeps == "caches" and is_cache(path)))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def files_in(folder: str) -> Iterator[str]:
    """Regular files and links, each as a path from `folder` that starts with a slash."""
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in (*folders, *files)):
            if os.path.islink(path) or os.path.isfile(path):
                yield path[len(folder.rstrip("/")) :]


class Originals:
    """Recognises a linked file under any name that it has been given in a trial."""

    def __init__(self, kept: str) -> None:
        found = (os.lstat(kept + path) for path in files_in(kept) if not path.endswith(_BYTECODE))
        self._known = {(seen.st_size, seen.st_mtime_ns) for seen in found if seen.st_size >= _LEAST_LINKED_BYTES}

    def __bool__(self) -> bool:
        return bool(self._known)

    def has(self, seen: os.stat_result) -> bool:
        return seen.st_nlink > 1 and (seen.st_size, seen.st_mtime_ns) in self._known


def restore(source: str, target: str, *, may_link: bool = True) -> bool:
    """Gives a run a kept file. True if it was written anew, and false for a link or a second name.

    A large file gets a second name, which must be `separate`d before it is written.
    """
    os.makedirs(os.path.dirname(target), exist_ok=True)
    is_large = os.lstat(source).st_size >= _LEAST_LINKED_BYTES
    return _copy(source, target, may_link=source.endswith(_BYTECODE) or (may_link and is_large))


def _copy(source: str, target: str, *, may_link: bool) -> bool:
    if may_link:
        with contextlib.suppress(OSError):
            os.link(source, target, follow_symlinks=False)
            return False
    shutil.copy2(source, target, follow_symlinks=False)
    return not os.path.islink(source)


def add(source: str, kept: str, path: str) -> None:
    """Keeps `source` as `path`, whole or not at all. It never replaces a file, which other launches may be using."""
    if not os.path.lexists(kept + path):
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=os.path.dirname(kept)) as drafts:
            _copy(source, f"{drafts}/file", may_link=True)
            os.makedirs(os.path.dirname(kept + path), exist_ok=True)
            os.rename(f"{drafts}/file", kept + path)


def separate(path: str, *, is_emptied: bool) -> None:
    """Replaces a second name of a kept file with a copy, so that a write reaches no other launch."""
    descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(path))
    os.close(descriptor)
    try:
        (shutil.copymode if is_emptied else shutil.copy2)(path, draft)
    except OSError:
        os.unlink(draft)
        raise
    os.rename(draft, path)


def remove_tree(folder: str) -> None:
    """An overlay leaves a folder that nobody may enter, and a program may leave some that nobody may change."""
    for parent, folders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def prune(kept: str, since: float) -> bool:
    """Drop what was written from `since` on, caches apart: it is the program's output. True if anything went."""
    output = [path for path in files_in(kept) if not is_cache(path) and os.lstat(kept + path).st_mtime >= since]
    for path in output:
        with contextlib.suppress(OSError):
            os.unlink(kept + path)
    return bool(output)
