"""Sketches what the program computes, for the controller to hold against the baseline's."""

from __future__ import annotations

import math
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._runtime.backends.support.calls import Call, is_ordinary, tensors_in
from tuner._runtime.base.judge import masked
from tuner._runtime.fast_path.wanted import reaching_the_program
from tuner._runtime.hook.events import Listener
from tuner._worker.facts import Answer, Answers
from tuner._worker.hook import units

# Enough calls to cover the first few dozen tokens of a generated text.
_FIRST_CALLS = 48
# After those, the gap between two recorded calls is this share of the calls so far.
_GAP = 0.1
_LOSSES = 6
# A report must not grow with a server's life.
_MOST_TEXTS = 100_000
# The third step is the first to use both updated weights and an optimizer's state that was itself updated.
_UPDATES = 3
# This many numbers of a tensor tell its distance from another to within a few percent of that distance.
_NUMBERS = 512
_COLUMNS = 32


def _places(size: int, most: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.arange(size) if size <= most else torch.randint(size, (most,), generator=generator)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().take(_places(tensor.numel(), _NUMBERS)).double()


def _is_readable(tensor: torch.Tensor) -> bool:
    is_real = not (tensor.is_complex() or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
    return is_real and is_ordinary(tensor)


def _unmasked(numbers: torch.Tensor) -> Any:
    return numbers.masked_fill(masked(numbers) & ~numbers.isnan(), 0).tolist()


def _table(tensor: torch.Tensor) -> list[list[float]]:
    width = max(1, tensor.shape[-1] if tensor.dim() > 1 else 1)
    height = tensor.numel() // width
    columns = _places(width, max(_COLUMNS, _NUMBERS // max(1, height)))
    rows = _places(height, _NUMBERS // len(columns))
    table: list[list[float]] = _unmasked(tensor.detach().take(rows[:, None] * width + columns).double())
    return table


def _first_input(call: Call) -> torch.Tensor:
    return next(filter(_is_readable, tensors_in(call)), torch.empty(0))


def _checksum(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_floating_point() else hash(tuple(_sample(tensor).tolist()))


def _answer_to(number: int, call: Call) -> Answer:
    first = _first_input(call)
    return Answer(number, _unmasked(_sample(first)), _checksum(first))


def _tokens_in(call: Call) -> int:
    """A call's first tensor may hold a recording or the positions, and its tokens come later."""
    tensors = (each for each in tensors_in(call) if not each.is_floating_point() and _is_readable(each))
    return hash(tuple(map(_checksum, tensors)))


def _telling(outputs: Any) -> list[torch.Tensor]:
    """The first and the last that hold fractions. Some models hand their tokens and masks back among their outputs."""
    tensors = list(filter(_is_readable, tensors_in(reaching_the_program(outputs))))
    tensors = [tensor for tensor in tensors if tensor.is_floating_point()] or tensors
    return tensors[:1] + tensors[1:][-1:]


class Recorder(Listener):
    def __init__(self, aside: Callable[[], AbstractContextManager[None]]) -> None:
        self._aside = aside
        self.answers = Answers()
        self.models: weakref.WeakSet[Module] = weakref.WeakSet()
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.trains = False
        # Whether the model was called by a `generate` method.
        self.generates = False
        self._calls = self._passes = self._updates = 0
        self._next_recorded = self._next_pass = 1.0
        self._thread = threading.local()
        self._models_in_order: list[weakref.ref[Module]] = []
        self._starts: list[tuple[torch.Tensor, torch.Tensor]] = []

    def before_call(self, model: Any, call: Call) -> None:
        if isinstance(model, Module) and model not in self.models:
            self.models.add(model)
            self._models_in_order.append(weakref.ref(model))
        self._calls += 1
        self._thread.answer = None
        if self._calls >= self._next_recorded:
            self._next_recorded = self._calls + (1 if self._calls < _FIRST_CALLS else _GAP * self._calls)
            with self._aside():
                self.generates = self.generates or units.is_generating()
                self._thread.answer = _answer_to(self._calls, call)
        if self.generates and not self._passes and len(self.answers.texts) < _MOST_TEXTS:
            with self._aside():
                self.answers.texts.append(_tokens_in(call))

    def after_call(self, model: Any, call: Call, outputs: Any) -> None:
        if answer := self._thread.answer:
            with self._aside():
                answer.outputs.extend(map(_table, [] if self._passes else _telling(outputs)))
                self.answers.calls.append(answer)

    def before_backward(self, loss: Any) -> None:
        self._passes += 1
        if self._passes < self._next_pass:
            return
        self._next_pass = self._passes + (1 if self._passes < _LOSSES else _GAP * self._passes)
        with self._aside():
            losses = [float(each.detach().sum()) for each in tensors_in(loss) if _is_readable(each)]
            if self._passes <= _LOSSES:
                self.answers.losses.extend(losses)
            if not all(map(math.isfinite, losses)):
                self.answers.broken_losses.append(self._passes)
            if self._passes == 1:
                models = [model for reference in self._models_in_order if (model := reference()) is not None]
                weights = [weight for model in models for weight in model.parameters() if weight.requires_grad]
                self._starts = [(weight, _sample(weight)) for weight in weights if _is_readable(weight)]
            elif self._passes in (2, _UPDATES + 1):
                self._note_moves(f"{self._passes - 1} backward pass(es)")

    def after_update(self, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)
        self.trains, self._updates = True, self._updates + 1
        if self._updates == _UPDATES:
            with self._aside():
                self._note_moves(f"{_UPDATES} updates")

    def _note_moves(self, moment: str) -> None:
        moves = [(_sample(weight) - start).square().mean().sqrt() for weight, start in self._starts]
        self.answers.moves[moment] = [float(move) for move in moves]
        self.trains = self.trains or any(moves)
