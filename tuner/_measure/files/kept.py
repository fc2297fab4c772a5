"""The new files of a program's first run that later runs start with, so that nothing is downloaded twice.

They lie in one folder, each under its full path.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator

_CACHE = re.compile(r"/(\.cache|__pycache__|torchinductor_[^/]*|\.torch|\.triton|\.keras|nltk_data)(/|$)")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR")


def is_cache(path: str) -> bool:
    folders = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    return bool(_CACHE.search(path)) or any(is_within(path, os.path.realpath(folder)) for folder in folders)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def files_in(folder: str) -> Iterator[str]:
    """Regular files and links, each as a path from `folder` that starts with a slash."""
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in (*folders, *files)):
            if os.path.islink(path) or os.path.isfile(path):
                yield path[len(folder.rstrip("/")) :]


def link(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def prune(kept: str, since: float) -> bool:
    """Drop what was written from `since` on, caches apart: it is the program's output. True if anything went."""
    output = [path for path in files_in(kept) if not is_cache(path) and os.lstat(kept + path).st_mtime >= since]
    for path in output:
        with contextlib.suppress(OSError):
            os.unlink(kept + path)
    return bool(output)
