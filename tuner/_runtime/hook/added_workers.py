"""Loads with workers for a program that has none, for as long as the batches are the ones that it would have got."""

from __future__ import annotations

import operator
import pickle
import random
import sys
import types
import zlib
from collections import deque
from typing import Any

import torch
from torch.utils.data import dataloader

from tuner._runtime.backends.support.signals import is_from_signal_handler
from tuner._runtime.hook.statelessness import KeepsState, Reading

# Up to these sizes in all, what a data set holds is compared between batches. That takes a few milliseconds.
_MOST_COMPARED_CONTAINERS = 1000
_MOST_COMPARED_ITEMS = 100_000
_MOST_COMPARED_BYTES = 4 << 20
_Workers: Any = dataloader._MultiProcessingDataLoaderIter


class AddedWorkers(_Workers):  # type: ignore[misc]
    """If the data set changes or a worker fails, the program's process loads that batch and the rest of the epoch."""

    def __init__(self, loader: Any, reading: Reading) -> None:
        """`loader` is a copy of the program's."""
        self._reading, self._state = reading, _State(reading)
        self._own_collate = loader.collate_fn
        self._fetcher: Any = None
        loader.collate_fn = _CheckedCollate(loader.collate_fn, reading)
        loader.worker_init_fn = loader.collate_fn.begin
        self._asked: deque[Any] = deque()
        # Without workers, a sampler draws its seed only when the first batch is wanted. So must this one.
        self._requests_put_off: int | None = 0
        super().__init__(loader)

    def _try_put_index(self) -> None:
        if self._requests_put_off is None:
            super()._try_put_index()
        else:
            self._requests_put_off += 1

    def _next_index(self) -> Any:
        self._asked.append(super()._next_index())
        return self._asked[-1]

    def _next_data(self) -> Any:
        put_off, self._requests_put_off = self._requests_put_off, None
        for _ in range(put_off or 0):
            self._try_put_index()
        if self._fetcher is None and self._asked and self._state == _State(self._reading):
            try:
                batch = super()._next_data()
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
            else:
                self._asked.popleft()
                return batch
        if self._fetcher is None:
            self._shutdown_workers()
            how = self._dataset, self._auto_collation, self._own_collate, self._drop_last
            self._fetcher = dataloader._DatasetKind.create_fetcher(self._dataset_kind, *how)
        if not self._asked:
            self._next_index()
        return self._fetcher.fetch(self._asked.popleft())


class _CheckedCollate:
    """In a worker, it raises for a batch that has drawn or changed anything, or that cannot be sent."""

    def __init__(self, collate: Any, reading: Reading) -> None:
        self._collate, self._reading = collate, reading

    def begin(self, worker: int) -> None:
        self._before = _State(self._reading), _generators()

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if (_State(self._reading), _generators()) != self._before:
            raise KeepsState
        _Sender(types.SimpleNamespace(write=len)).dump(batch)
        return batch


class _Sender(pickle.Pickler):
    """Fails where a worker's queue would, which only prints the error and leaves the program waiting."""

    def persistent_id(self, value: Any) -> int | None:
        is_array = type(value).__name__ == "ndarray" and not value.dtype.hasobject
        if isinstance(value, torch.Tensor) and value.requires_grad:
            raise KeepsState
        return 0 if is_array or isinstance(value, torch.Tensor) else None


def _generators() -> bytes:
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), torch.get_rng_state().tolist(), numpy and numpy.get_state()))


class _State:
    """The objects that loading reads, and numbers that change with their contents."""

    def __init__(self, reading: Reading) -> None:
        self._objects = [names.get(name) for names, name in reading.globals]
        self._numbers, room = [], _MOST_COMPARED_BYTES
        for held in reading.containers[:_MOST_COMPARED_CONTAINERS]:
            if isinstance(held, torch.Tensor):
                self._numbers.append(0 if held.is_inference() else held._version)
            elif not hasattr(held, "nbytes"):
                self._numbers.append(len(held))
                if len(self._objects) + len(held) <= _MOST_COMPARED_ITEMS:
                    self._objects += held.values() if hasattr(held, "values") else held
            elif held.nbytes <= room:
                room -= held.nbytes
                self._numbers.append(zlib.crc32(held.tobytes()))

    def __eq__(self, other: Any) -> bool:
        return bool(self._numbers == other._numbers and all(map(operator.is_, self._objects, other._objects)))
