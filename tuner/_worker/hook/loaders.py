"""Gives the program's DataLoaders another number of workers, where that cannot change what they load."""

from __future__ import annotations

import functools
import multiprocessing
import pickle
import sys
import types
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

# What torch uses where a program does not say.
_PREFETCH = 2
_SHARED = (torch.Tensor, type, types.FunctionType, types.ModuleType)

# Of the DataLoaders that were iterated: whether each can be changed, and how many workers it really started.
STARTED: set[tuple[bool, int]] = set()


def patch(workers: int | None) -> None:
    original, has_said = DataLoader.__iter__, False
    verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    @functools.wraps(original)
    def iterate(loader: Any) -> Any:
        nonlocal has_said
        can_change = verdicts[loader] = verdicts[loader] if loader in verdicts else _can_change(loader)
        changes = workers is not None and workers != loader.num_workers
        if changes and not can_change and not has_said:
            has_said = True
            print("tune: a DataLoader keeps its own number of workers, which its data may depend on.", file=sys.stderr)
        iterator = original(_with_workers(loader, workers or 0) if changes and can_change else loader)
        STARTED.add((can_change, len(getattr(iterator, "_workers", ()))))
        return iterator

    DataLoader.__iter__ = iterate  # type: ignore[method-assign]


def _with_workers(loader: Any, workers: int) -> Any:
    """A copy, so that the program's own loader says what it was made with."""
    changed = object.__new__(type(loader))
    vars(changed).update(vars(loader), num_workers=workers)
    if not workers:
        vars(changed).update(timeout=0, prefetch_factor=None)
    elif not loader.num_workers:
        # A program that was written without workers may not be safe to import again, as other start methods do.
        changed.prefetch_factor, changed.multiprocessing_context = _PREFETCH, "fork"
    return changed


def _can_change(loader: Any) -> bool:
    """Each worker of an iterable data set would yield all of it, and workers would share an open file's position."""
    if isinstance(loader.dataset, IterableDataset) or loader.worker_init_fn or loader.persistent_workers:
        return False
    if multiprocessing.current_process().daemon:
        return False
    return bool(loader.num_workers) or _holds_nothing_open((loader.dataset, loader.collate_fn))


def _holds_nothing_open(value: Any) -> bool:
    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return 0 if isinstance(part, _SHARED) or type(part).__name__ in ("ndarray", "memmap") else None

    try:
        Pickler(types.SimpleNamespace(write=len)).dump(value)
    # Files, connections and locks each refuse in their own way.
    except Exception:
        return False
    return True
