"""Sketches what the program's first steps compute, for the controller to hold against the baseline's."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._backends.support.calls import Call, tensors_in
from tuner._worker.fast_path.distance import masked
from tuner._worker.hook.events import Listener
from tuner._worker.hook.protocol import Answers

# Enough calls to cover the first few dozen tokens of a generated text.
_CALLS = 48
_LOSSES = 6
# The third step is the first to use both updated weights and an optimizer's state that was itself updated.
_UPDATES = 3
# This many numbers of a tensor tell its distance from another to within a few percent of that distance.
_NUMBERS = 512


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    size, generator = tensor.numel(), torch.Generator().manual_seed(0)
    places = torch.arange(size) if size <= _NUMBERS else torch.randint(size, (_NUMBERS,), generator=generator)
    return tensor.detach().take(places).double()


def _is_readable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_nested or tensor.is_quantized)
    is_real = not (tensor.is_complex() or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
    return is_plain and is_real and tensor.is_cpu and tensor.layout is torch.strided


def _sketch(tensor: torch.Tensor) -> list[float]:
    sample = _sample(tensor)
    return sample.masked_fill(masked(sample) & ~sample.isnan(), 0).tolist()


def _telling(outputs: Any) -> list[torch.Tensor]:
    """The first and the last that hold fractions. Some models hand their tokens and masks back among their outputs."""
    tensors = list(filter(_is_readable, tensors_in(outputs)))
    tensors = [tensor for tensor in tensors if tensor.is_floating_point()] or tensors
    return tensors[:1] + tensors[1:][-1:]


class Recorder(Listener):
    def __init__(self, aside: Callable[[], AbstractContextManager[None]]) -> None:
        self._aside = aside
        self.answers = Answers()
        self.models: weakref.WeakSet[Module] = weakref.WeakSet()
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.trains = False
        self._calls = self._passes = self._updates = 0
        self._models_in_order: list[weakref.ref[Module]] = []
        self._starts: list[tuple[torch.Tensor, torch.Tensor]] = []

    def before_call(self, model: Any, call: Call) -> None:
        if isinstance(model, Module) and model not in self.models:
            self.models.add(model)
            self._models_in_order.append(weakref.ref(model))
        if not self._calls:
            with self._aside():
                for tensor in list(filter(_is_readable, tensors_in(call)))[:1]:
                    self.answers.first_input.extend(_sketch(tensor))
        self._calls += 1

    def after_call(self, model: Any, call: Call, outputs: Any) -> None:
        if self._calls <= _CALLS and not self._passes:
            with self._aside():
                self.answers.outputs.extend(map(_sketch, _telling(outputs)))

    def before_backward(self, loss: Any) -> None:
        self._passes += 1
        if self._passes > _LOSSES:
            return
        with self._aside():
            self.answers.losses.extend(float(each.detach().sum()) for each in tensors_in(loss) if _is_readable(each))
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
