"""Keeps copies of some of a program's calls, drawn evenly from all that it makes. They never leave its memory."""

from __future__ import annotations

import contextlib
import random
import threading
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._runtime.backends.support.calls import Call, tensors_in
from tuner._runtime.fast_path.models import without_wrappers
from tuner._runtime.fast_path.wanted import wanted_output
from tuner._runtime.hook.events import Listener
from tuner._worker.protocol import Fork

# It holds as many calls as fit in these bytes, within these bounds. A single call may be this large.
_BYTES = 96 << 20
_FEWEST_CALLS, _MOST_CALLS = 3, 24
_LARGEST_CALL = 256 << 20


@dataclass
class Recorded:
    model: Module
    call: Call
    needs_gradients: bool
    is_training: bool
    autocast: torch.dtype | None
    size: int
    # The one output that reached the program, if the others did not.
    wanted: str | None
    seconds: float = 0.0


class CallSample(Listener):
    def __init__(self, aside: Callable[[], AbstractContextManager[None]]) -> None:
        self._aside, self._random, self._thread = aside, random.Random(0), threading.local()
        self.calls: list[Recorded] = []
        self.optimizers: list[Optimizer] = []
        self.is_closed = self.has_backward = self._is_full = False
        self._seen = self._with_gradients = self._updates = 0

    @property
    def size(self) -> int:
        return sum(each.size for each in self.calls)

    @property
    def updates_a_call(self) -> float:
        """For each call with gradients, how often each optimizer steps."""
        return self._updates / max(1, len(self.optimizers)) / max(1, self._with_gradients)

    def calls_of(self, model: Module) -> list[Call]:
        return [each.call for each in self.calls if each.model is model]

    def close(self) -> Callable[[Fork], None] | None:
        """Returns what starts a fork that replays it, unless it is empty."""
        from tuner._worker.watch.replay import Forks

        self.is_closed = True
        return Forks(self).start if self.calls else None

    def before_call(self, model: Any, call: Call) -> None:
        self._thread.open = None
        if self.is_closed or not isinstance(model, Module):
            return
        self._seen += 1
        self._with_gradients += torch.is_grad_enabled()
        self._is_full |= len(self.calls) >= _MOST_CALLS or (len(self.calls) >= _FEWEST_CALLS and self.size > _BYTES)
        place = self._random.randrange(self._seen) if self._is_full else len(self.calls)
        if self._is_full and place >= len(self.calls):
            return
        # Whatever the program passes may refuse to be copied.
        with self._aside(), contextlib.suppress(Exception):
            size = sum(tensor.nbytes for tensor in tensors_in(call))
            if size <= _LARGEST_CALL:
                autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
                needs_gradients = torch.is_grad_enabled()
                with torch.inference_mode(False):
                    copy = call.copied()
                recorded = Recorded(
                    without_wrappers(model)[0], copy, needs_gradients, model.training, autocast, size, wanted_output()
                )
                self._thread.open = place, recorded, time.monotonic()

    def after_call(self, model: Any, call: Call, outputs: Any) -> None:
        if self._thread.open and outputs is not None:
            place, recorded, began = self._thread.open
            recorded.seconds = time.monotonic() - began
            self.calls[place : place + 1] = [recorded]

    def before_backward(self, loss: Any) -> None:
        self.has_backward = True

    def after_update(self, optimizer: Optimizer) -> None:
        self._updates += 1
        if not self.is_closed and not any(each is optimizer for each in self.optimizers):
            self.optimizers.append(optimizer)
