"""Keeps converted models on disk. An entry appears whole or not at all, and only one process builds it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import hashlib
import multiprocessing.util
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Callable

import torch
from torch.utils import _pytree as pytree

from tuner._runtime.base.folders import (
    CHECKSUM,
    CONVERTED_MODELS,
    cache_folder,
    checksum_of,
    converted_folder,
    is_whole,
)

# Room for a few dozen models of ResNet-50's or BERT's size. Past it, those that were used longest ago go.
_MOST_BYTES = 8 << 30
# Part of each key, and so of the names of the int8 models that have been exported.
_LAYOUT = 4
# An entry that was found this recently may still be being loaded.
_IN_USE_SECONDS = 600
_RETRY_SECONDS = 0.05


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


def find(name: str) -> Path | None:
    """With the export, or else in the cache. Neither need be writable, and readers never wait for each other."""
    for root in filter(None, (os.environ.get(CONVERTED_MODELS), converted_folder())):
        if is_whole(entry := Path(root, name)):
            with contextlib.suppress(OSError):
                os.utime(entry)
            return entry
    return None


def store(name: str, fill: Callable[[Path], None], before_waiting: Callable[[], None] = lambda: None) -> Path:
    """`fill` is given an empty folder, unless another process has made the entry in the meantime."""
    root = folder(os.path.basename(converted_folder())) or _own_folder(os.getpid())
    entry = root / name
    with _locked(entry, before_waiting) as is_alone:
        if is_whole(entry):
            return entry
        for left_by_a_crash in root.glob(f"{name}.draft*") if is_alone else ():
            shutil.rmtree(left_by_a_crash, ignore_errors=True)
        draft = Path(tempfile.mkdtemp(prefix=f"{name}.draft", dir=root))
        try:
            fill(draft)
            (draft / CHECKSUM).write_text(checksum_of(draft, but=CHECKSUM))
            # Where there are no locks, another process may have been quicker, and may be reading its own.
            if not is_whole(entry):
                shutil.rmtree(entry, ignore_errors=True)
                with contextlib.suppress(OSError):
                    draft.rename(entry)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    make_room(root)
    return entry


@functools.cache
def _own_folder(process: int) -> Path:
    """For a process that has no cache. Its forks must not remove it when they exit."""
    path = Path(tempfile.mkdtemp(prefix="tune-models-"))
    multiprocessing.util.Finalize(None, shutil.rmtree, (path, True), exitpriority=0)
    return path


@contextlib.contextmanager
def _locked(entry: Path, before_waiting: Callable[[], None]) -> Iterator[bool]:
    """It gives whether the lock is really held. A fork does not inherit this kind."""
    is_held = True
    with entry.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            before_waiting()
            _wait_for(lock)
        # Lustre and some NFS mounts have no locks. Several processes may then each build the entry.
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            is_held = False
        yield is_held


def _wait_for(lock: IO[str]) -> None:
    """Not in the kernel, which sees a deadlock where each of two processes has a thread that waits for the other."""
    while True:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(_RETRY_SECONDS)


def make_room(root: Path) -> None:
    total = 0
    with contextlib.suppress(FileNotFoundError):
        for entry in sorted(filter(Path.is_dir, root.iterdir()), key=lambda path: -path.stat().st_mtime):
            total += sum(file.stat().st_size for file in entry.rglob("*"))
            if total > _MOST_BYTES and entry.stat().st_mtime < time.time() - _IN_USE_SECONDS:
                shutil.rmtree(entry, ignore_errors=True)
