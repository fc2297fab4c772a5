"""Makes a pass over a few of the recorded calls, as the program made them: with backward passes and updates."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Callable

import torch

from tuner._runtime.backends.support.calls import samples_in, tensors_in
from tuner._runtime.fast_path.wanted import reaching_the_program, replaying
from tuner._runtime.hook.events import Listener
from tuner._worker.watch.call_sample import CallSample, Recorded

# Each candidate makes a dozen passes, so one pass may take about this long.
_PASS_SECONDS = 0.4
_FEWEST_CALLS = 2
# Fewer rows than this would favour other kernels than the program's batches do.
_FEWEST_ROWS = 4
# A step with its backward pass takes about this many times as long as the call.
_WITH_BACKWARD = 3


class Passes:
    def __init__(self, sample: CallSample, aside: Callable[[], AbstractContextManager[None]]) -> None:
        self._sample, self._aside = sample, aside
        self._calls = _within(sample.calls, _PASS_SECONDS / (_WITH_BACKWARD if sample.has_backward else 1))
        self.listener = Listener()
        # The loss is made up, and must not lead the weights astray.
        for group in (group for optimizer in sample.optimizers for group in optimizer.param_groups):
            group["lr"] = 0 * group["lr"]

    @property
    def have_answers(self) -> bool:
        return not all(each.is_training for each in self._calls)

    def answers(self) -> list[torch.Tensor]:
        """Makes a pass, and returns the fractions that the calls in eval mode gave."""
        torch.manual_seed(0)
        found: list[torch.Tensor] = []
        self.run(found)
        return found

    def run(self, answers: list[torch.Tensor] | None = None) -> None:
        due = 0.0
        for recorded in self._calls:
            outputs = self._call(recorded)
            if answers is not None and not recorded.is_training:
                answers += [each.detach().clone() for each in tensors_in(outputs) if each.is_floating_point()]
            if recorded.needs_gradients and self._sample.has_backward:
                self._backward(outputs)
                due += self._sample.updates_a_call
        for _ in range(math.ceil(due - 1e-9)):
            self._update()

    def _call(self, recorded: Recorded) -> Any:
        model = recorded.model
        with self._aside():
            call = recorded.call.copied()
            if model.training != recorded.is_training:
                model.train(recorded.is_training)
        autocast = torch.autocast("cpu", recorded.autocast) if recorded.autocast else contextlib.nullcontext()
        with torch.set_grad_enabled(recorded.needs_gradients), autocast, replaying(recorded.wanted):
            self.listener.before_call(model, call)
            return reaching_the_program(call.on(model))

    def _backward(self, outputs: Any) -> None:
        ends = [each for each in tensors_in(outputs) if each.requires_grad]
        losses = [each for each in ends if not each.dim()] or [each.square().mean() for each in ends]
        if losses:
            self.listener.before_backward(losses[0])
            torch.autograd.backward(losses)

    def _update(self) -> None:
        for optimizer in self._sample.optimizers:
            optimizer.step()
            optimizer.zero_grad()
            self.listener.after_update(optimizer)


def _within(calls: Sequence[Recorded], seconds: float) -> list[Recorded]:
    """Evenly spread from the quickest call to the slowest, and with fewer rows if that still takes too long."""
    ordered = sorted(calls, key=lambda each: each.seconds)
    typical = max(1e-6, sum(each.seconds for each in ordered) / len(ordered))
    count = min(len(ordered), max(1 if _are_alike(calls) else _FEWEST_CALLS, int(seconds / typical)))
    chosen = [ordered[(2 * index + 1) * len(ordered) // (2 * count)] for index in range(count)]
    share = seconds / max(1e-6, sum(each.seconds for each in chosen))
    return [_with_fewer_rows(each, share) for each in chosen]


def _are_alike(calls: Sequence[Recorded]) -> bool:
    """Whether one stands for all. Tokens of one shape may still differ in their padding."""
    kinds = {(each.model, each.is_training, *(x.shape for x in tensors_in(each.call))) for each in calls}
    return len(kinds) == 1 and all(tensor.is_floating_point() for tensor in tensors_in(calls[0].call))


def _with_fewer_rows(recorded: Recorded, share: float) -> Recorded:
    rows = samples_in(recorded.call)
    kept = max(_FEWEST_ROWS, math.ceil(share * rows))
    if 2 * kept > rows:
        return recorded
    call = recorded.call.copied(lambda tensor: (tensor[:kept] if tensor.shape[:1] == (rows,) else tensor).clone())
    try:
        with torch.no_grad():
            call.copied().on(recorded.model)
    # Its first dimension may be no batch.
    except Exception:
        return recorded
    return replace(recorded, call=call)
