"""Threads that each have a share of the process's cores, and that run the groups of one call's rows at once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Callable, NamedTuple

import torch

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.base.cores import Core, largest_shares, read_cores


class Stream(threading.Thread):
    """Whatever it runs is part of a call that another thread made."""


class Seat(NamedTuple):
    threads: int
    # None leaves the placement to the system.
    cpus: list[int] | None


def seats_on(cores: Sequence[Core], streams: int, threads: int) -> list[Seat]:
    """A process with fewer threads than cores may share those with others, and so holds on to none."""
    streams = min(streams, threads)
    if threads < len(cores):
        return [Seat(threads // streams, None)] * streams
    shares = largest_shares(cores, streams)
    masks = [[cpu for core in share for cpu in core.cpus] for share in shares]
    each = min(threads // len(cores) * len(shares[0]), *map(len, masks))
    return [Seat(each, cpus) for cpus in masks]


def streams_for(count: int) -> Streams:
    """All of a process's models share them. Raises `Refusal`."""
    return _streams(count, torch.get_num_threads(), os.getpid())


@functools.cache
def _streams(count: int, threads: int, process: int) -> Streams:
    if getattr(ctypes.CDLL(None), "omp_get_proc_bind", int)():
        raise Refusal("OpenMP's binding would put them all on the same cores")
    seats = seats_on(read_cores(Path("/"), os.sched_getaffinity(0)), count, threads)
    if len(seats) < 2:
        raise Refusal("the process has one thread, or one core")
    return Streams(seats)


class Streams:
    """The standard library's pool takes no work once the main thread has ended, so these threads are our own."""

    def __init__(self, seats: Sequence[Seat]) -> None:
        self.count, self.threads, self.are_held = len(seats), seats[0].threads, bool(seats[0].cpus)
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        own, seated = torch.get_num_threads(), threading.Barrier(len(seats) + 1)
        for seat in seats:
            Stream(target=self._serve, args=(seat, seated), name="tune stream", daemon=True).start()
        seated.wait()
        # torch gives each new thread the count that was set last.
        torch.set_num_threads(own)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Without gradients. Whichever stream is free takes the next item."""
        mode = torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad
        futures: list[Future[Any]] = [Future() for _ in items]
        for future, item in zip(futures, items):
            self._work.put((future, functools.partial(_within, mode, function, item)))
        wait(futures)
        return [future.result() for future in futures]

    def _serve(self, seat: Seat, seated: threading.Barrier) -> None:
        # A thread's first question sets its count to the process's.
        torch.get_num_threads()
        torch.set_num_threads(seat.threads)
        if seat.cpus:
            # A sandbox may deny it, and the system then places the stream.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, seat.cpus)
        seated.wait()
        while True:
            _settle(*self._work.get())


def _within(mode: Any, function: Callable[[Any], Any], item: Any) -> Any:
    with mode():
        return function(item)


def _settle(future: Future[Any], work: Callable[[], Any]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
