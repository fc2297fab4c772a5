"""Gives the program's DataLoaders another number of workers, where that cannot change what they load."""

from __future__ import annotations

import functools
import multiprocessing
import operator
import sys
import weakref
import zlib
from collections import deque
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader

from tuner._worker.hook.statelessness import KeepsState, Reading

# What torch uses where a program does not say.
_PREFETCH = 2
# Up to these sizes, what a data set holds is compared between batches item by item. Beyond them, only its length is.
_MOST_COMPARED_ITEMS = 1000
_MOST_COMPARED_BYTES = 1 << 18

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
        if changes and not reading and not has_said:
            has_said = True
            print(f"tune: a DataLoader keeps its own number of workers, since {refusals[loader]}.", file=sys.stderr)
        if not (changes and reading):
            iterator = original(loader)
        elif loader.num_workers:
            iterator = original(_with_workers(loader, workers or 0))
        else:
            iterator = _AddedWorkers(_with_workers(loader, workers or 0), reading)
        STARTED.add((loader not in refusals, len(getattr(iterator, "_workers", ()))))
        return iterator

    DataLoader.__iter__ = iterate  # type: ignore[method-assign]


class _AddedWorkers(dataloader._MultiProcessingDataLoaderIter):
    """Workers hold the data set as it was. If the program changes it within an epoch, it loads the rest itself."""

    def __init__(self, loader: Any, reading: Reading) -> None:
        self._asked: deque[Any] = deque()
        self._reading, self._state, self._fetcher = reading, _state_of(reading), None
        super().__init__(loader)  # type: ignore[no-untyped-call]

    def _next_index(self) -> Any:
        self._asked.append(super()._next_index())  # type: ignore[no-untyped-call]
        return self._asked[-1]

    def _next_data(self) -> Any:
        if self._fetcher is None and not _is_same(self._state, _state_of(self._reading)):
            self._shutdown_workers()  # type: ignore[no-untyped-call]
            how = self._dataset, self._auto_collation, self._collate_fn, self._drop_last
            self._fetcher = dataloader._DatasetKind.create_fetcher(self._dataset_kind, *how)
        if self._fetcher is not None:
            if not self._asked:
                self._next_index()
            return self._fetcher.fetch(self._asked.popleft())
        if self._asked:
            self._asked.popleft()
        return super()._next_data()  # type: ignore[no-untyped-call]


def _state_of(reading: Reading) -> tuple[list[Any], list[Any]]:
    """The objects that loading reads, and numbers that change with their contents."""
    objects, numbers = [names.get(name) for names, name in reading.globals], []
    for held in reading.containers[:_MOST_COMPARED_ITEMS]:
        if isinstance(held, (dict, list)):
            numbers.append(len(held))
            if len(held) <= _MOST_COMPARED_ITEMS:
                objects += held.values() if isinstance(held, dict) else held
        elif isinstance(held, torch.Tensor):
            numbers.append(0 if held.is_inference() else held._version)
        elif held.nbytes <= _MOST_COMPARED_BYTES:
            numbers.append(zlib.crc32(held.tobytes()))
    return objects, numbers


def _is_same(then: tuple[list[Any], list[Any]], now: tuple[list[Any], list[Any]]) -> bool:
    return then[1] == now[1] and all(map(operator.is_, then[0], now[0]))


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
