"""Keeps converted models on disk. An entry appears whole or not at all, and only one process builds it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable, TypeVar

import torch
from torch.utils import _pytree as pytree

from tuner._runtime.base.folders import cache_folder, checksum_of

T = TypeVar("T")
# Room for a few dozen models of ResNet-50's or BERT's size. Past it, those that were used longest ago go.
_MOST_BYTES = 8 << 30
# Raised whenever an entry's contents change for the same key.
_LAYOUT = 4
_CHECKSUM = "checksum"


def key(*parts: Any) -> str:
    """Tensors count with their contents, and all else with its repr."""
    digest = hashlib.sha256()
    leaves, structure = pytree.tree_flatten((_LAYOUT, torch.__version__, *parts))
    digest.update(repr(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            dense = leaf.detach().contiguous()
            digest.update(repr((dense.dtype, dense.shape)).encode())
            digest.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()) if dense.nbytes else b"")
        else:
            digest.update(repr(leaf).encode() + b"\0")
    return digest.hexdigest()[:32]


def folder(name: str) -> Path | None:
    """None where nothing can be written. Entries hold weights, so only their owner may read them."""
    path = Path(cache_folder(), name)
    with contextlib.suppress(OSError):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path if os.access(path, os.W_OK) else None


def cached(name: str, build: Callable[[Path], None], load: Callable[[Path], T]) -> T:
    """`build` fills an empty folder, and `load` reads it."""
    root = folder("models")
    if root is None:
        with tempfile.TemporaryDirectory() as scratch:
            build(Path(scratch))
            return load(Path(scratch))
    entry = root / name
    with _locked(entry, wait=True) as is_alone:
        if _is_whole(entry):
            with contextlib.suppress(OSError):
                os.utime(entry)
                return load(entry)
        for left_by_a_crash in root.glob(f"{name}.draft*") if is_alone else ():
            shutil.rmtree(left_by_a_crash, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{name}.draft", dir=root) as scratch:
            draft = Path(scratch, "entry")
            draft.mkdir()
            build(draft)
            (draft / _CHECKSUM).write_text(checksum_of(draft, but=_CHECKSUM))
            # Where there are no locks, another process may have been quicker, and may be reading its own.
            if not _is_whole(entry):
                shutil.rmtree(entry, ignore_errors=True)
                with contextlib.suppress(OSError):
                    draft.rename(entry)
        make_room(root)
        return load(entry)


def _is_whole(entry: Path) -> bool:
    """A disk can lose what it had not written when the power went."""
    with contextlib.suppress(OSError, ValueError):
        return (entry / _CHECKSUM).read_text() == checksum_of(entry, but=_CHECKSUM)
    return False


def slowest(name: str, seconds: float) -> float:
    """The longest that this preparation has ever taken here, which is its cost with empty caches."""
    if root := folder("times"):
        with contextlib.suppress(OSError, ValueError):
            seconds = max(seconds, float((root / name).read_text()))
        with contextlib.suppress(OSError):
            (root / name).write_text(str(seconds))
    return seconds


@contextlib.contextmanager
def _locked(entry: Path, *, wait: bool) -> Iterator[bool]:
    """It gives whether the lock is really held."""
    is_held = True
    with entry.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        # Lustre and some NFS mounts have no locks. Several processes may then each build the entry.
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            is_held = False
        yield is_held


def make_room(root: Path) -> None:
    """An entry that is in use, such as the one just built, is locked and stays."""
    total = 0
    with contextlib.suppress(FileNotFoundError):
        for entry in sorted(filter(Path.is_dir, root.iterdir()), key=lambda path: -path.stat().st_mtime):
            total += sum(file.stat().st_size for file in entry.rglob("*"))
            if total > _MOST_BYTES:
                with contextlib.suppress(BlockingIOError), _locked(entry, wait=False):
                    shutil.rmtree(entry, ignore_errors=True)
