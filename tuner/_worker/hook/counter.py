"""Turns a program's calls, backward passes and optimizer steps into steps of each kind, with their samples."""

from __future__ import annotations

import threading
import time
from types import FrameType
from typing import Any, Callable

import torch
from torch.optim import Optimizer

from tuner._runtime.backends.support.calls import Call
from tuner._runtime.hook.events import THREAD, Listener, steps_under_way
from tuner._worker.hook import units
from tuner._worker.hook.batches import BatchDimensions
from tuner._worker.protocol import BACKWARD, CALL, FORWARD, KINDS, OPTIMIZER
from tuner._worker.reporter import Step


class _Lead:
    """Of several models or optimizers that take turns, one marks the steps. One that laps it takes its place."""

    def __init__(self) -> None:
        self._lead: object = None
        self._since: set[object] = set()

    def marks_step(self, key: object) -> bool:
        if self._lead is None or key in self._since:
            self._lead = key
        self._since.add(key)
        if key == self._lead:
            self._since.clear()
        return key == self._lead


class _OpenUnit:
    """Its end is not seen, so it counts when the next one begins, or when its thread ends."""

    def __init__(self, frame: FrameType, step: Step | None, report: Callable[[Step], None]) -> None:
        self.frame, self._step, self._report = frame, step, report

    def close(self) -> None:
        step, self._step = self._step, None
        if step:
            self._report(step)

    __del__ = close


class _Thread(threading.local):
    def __init__(self) -> None:
        self.leads = {kind: _Lead() for kind in KINDS}
        self.unit: _OpenUnit | None = None
        self.in_unit = False
        self.began = 0.0
        self.batch_inside: int | None = None
        # The batch of the first call since the last backward pass, and of each pass since the last step.
        self.batch: list[int | None] = []
        self.passes: list[int | None] = []
        self.passes_in_update = 0


class Counter(Listener):
    def __init__(self, kind: str | None, report: Callable[[Step], None], dimensions: BatchDimensions) -> None:
        self._kinds, self._report = (kind,) if kind else KINDS, report
        self._thread, self._dimensions = _Thread(), dimensions
        self._has_several_optimizers = self._optimizers_alternate = False

    def finish(self) -> None:
        if self._thread.unit:
            self._thread.unit.close()

    def before_call(self, model: Any, call: Call) -> None:
        thread = self._thread
        if CALL in self._kinds:
            frame = units.enclosing_unit()
            thread.in_unit = frame is not None
            if frame is not None and (thread.unit is None or frame is not thread.unit.frame):
                self.finish()
                name = units.name_of(frame)
                step = Step(CALL, f"one call of {name}", units.samples_of(frame), time.monotonic())
                thread.unit = _OpenUnit(frame, step if thread.leads[CALL].marks_step(name) else None, self._report)
        thread.batch_inside, thread.began = None, time.monotonic()
        if not isinstance(model, torch.nn.Module):
            # A compiled function may make the backward pass and the update too, before it returns.
            self._note_first_batch(self._dimensions.samples(model, call, None))
        elif not self._dimensions.is_known(model):
            THREAD.on_part = self._note_batch

    def after_call(self, model: Any, call: Call, outputs: Any) -> None:
        thread, THREAD.on_part = self._thread, None
        samples = self._dimensions.samples(model, call, thread.batch_inside)
        if isinstance(model, torch.nn.Module):
            self._note_first_batch(samples)
        for kind in (FORWARD,) if thread.in_unit else (FORWARD, CALL):
            if kind in self._kinds and thread.leads[kind].marks_step(id(model)):
                name = getattr(model, "__name__", None) or type(getattr(model, "_orig_mod", model)).__name__
                self._report(Step(kind, f"one call of {name}", samples, thread.began))

    def after_backward(self) -> None:
        thread = self._thread
        batch, thread.batch = thread.batch, []
        # LBFGS goes over the same batch several times in a step.
        thread.passes_in_update += steps_under_way() > 0
        if batch and thread.passes_in_update < 2 and OPTIMIZER in self._kinds:
            thread.passes += batch
        if BACKWARD in self._kinds:
            self._report(Step(BACKWARD, "one backward pass", batch[0] if batch else None))

    def after_update(self, optimizer: Optimizer) -> None:
        thread = self._thread
        thread.passes_in_update = 0
        if OPTIMIZER not in self._kinds:
            return
        if not thread.leads[OPTIMIZER].marks_step(id(optimizer)):
            self._has_several_optimizers = True
            self._optimizers_alternate = self._optimizers_alternate or bool(thread.passes)
            return
        passes, thread.passes, thread.batch = thread.passes or thread.batch, [], []
        # Several passes gather gradients over as many batches. In a GAN they all serve one batch.
        counted = passes[:1] if self._optimizers_alternate else passes
        samples = sum(filter(None, counted)) if counted and all(counted) else None
        self._report(
            Step(OPTIMIZER, f"one step of {'each' if self._has_several_optimizers else 'the'} optimizer", samples)
        )

    def _note_first_batch(self, samples: int | None) -> None:
        if not self._thread.batch and torch.is_grad_enabled():
            self._thread.batch.append(samples)

    def _note_batch(self, module: Any, args: tuple[Any, ...], outputs: Any) -> None:
        self._thread.batch_inside = self._thread.batch_inside or self._dimensions.batch_at(module, args)
