"""Gives the program's DataLoaders another number of workers, where that cannot change what they load."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import sys
import weakref
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from tuner._runtime.hook.added_workers import AddedWorkers
from tuner._runtime.hook.statelessness import KeepsState, Reading

# What torch uses where a program does not say.
_PREFETCH = 2

# Of the DataLoaders that were iterated: whether each can be changed, and how many workers it really started.
STARTED: set[tuple[bool, int]] = set()


def patch(workers: int | None) -> None:
    original, has_said = DataLoader.__iter__, False
    refusals: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    @functools.wraps(original)
    def iterate(loader: Any) -> Any:
        nonlocal has_said
        reading, changes = None, workers is not None and workers != loader.num_workers
        # It is read again for each epoch that is changed, since the program may have given it other transforms.
        if loader not in refusals and (changes or (workers is None and not any(can for can, _ in STARTED))):
            try:
                reading = _read(loader)
            except KeepsState as reason:
                refusals[loader] = str(reason)
            except RecursionError:
                refusals[loader] = "its objects are nested too deeply to be read"
        if changes and not reading and not has_said:
            has_said = True
            print(f"tune: a DataLoader keeps its own number of workers, since {refusals[loader]}.", file=sys.stderr)
        if not (changes and reading):
            iterator = original(loader)
        elif loader.num_workers:
            iterator = original(_with_workers(loader, workers or 0))
            if not workers:
                # The program's workers would have had the sampler draw its seed by now.
                iterator._sampler_iter = itertools.chain(
                    [*itertools.islice(iterator._sampler_iter, 1)], iterator._sampler_iter
                )
        else:
            iterator = AddedWorkers(_with_workers(loader, workers or 0), reading)
        STARTED.add((loader not in refusals, len(getattr(iterator, "_workers", ()))))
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


def _read(loader: Any) -> Reading:
    """Raises `KeepsState` unless the number of workers makes no difference to the batches."""
    if isinstance(loader.dataset, IterableDataset):
        raise KeepsState("each worker of an iterable data set would yield all of it")
    if loader.worker_init_fn or loader.persistent_workers or multiprocessing.current_process().daemon:
        raise KeepsState("its workers are set up by the program")
    if type(loader)._get_iterator is not DataLoader._get_iterator:
        raise KeepsState("it has an iterator of its own")
    for sampler in (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
        is_stock = type(sampler).__module__.startswith(("torch.utils.data", "builtins", "accelerate."))
        if not is_stock:
            # Workers ask it for indices ahead of time, before the program has told it about the batches between.
            Reading(sampler)
    return Reading(loader.dataset, loader.collate_fn)
