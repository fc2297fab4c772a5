"""The engine that captures a module's call as one graph."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.nn import Module

from tuner._runtime.backends.support.calls import Call
from tuner._runtime.backends.support.conversions import Unconvertible
from tuner._runtime.backends.support.process import undisturbed, without_collections
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.engine import Declined, Engine, NeedsFixedSizes, Unprepared
from tuner._runtime.fast_path.models import parts_of, weights_in
from tuner._runtime.fast_path.private_names import lacking_for_capture
from tuner._runtime.fast_path.task import task_of
from tuner._runtime.fast_path.wanted import WANTED, wanted_output

# Each part takes seconds to prepare, so one with less than an even share among this many is not worth it.
_MOST_PARTS = 64


def new_capture(context: Context, *, is_fixed: bool = False) -> Any:
    with undisturbed(imports=True):
        if reason := lacking_for_capture():
            raise Declined(reason)
        # Importing Dynamo takes seconds, which a model that needs no graph is spared.
        from tuner._runtime.fast_path.capture import Capture

        return Capture(context, is_fixed=is_fixed)


class GraphEngine(Engine[Call]):
    def __init__(self, model: Module, context: Context, calibration: Sequence[Call] = (), least: int = 0) -> None:
        """A part of the model needs at least `least` weights to be tried."""
        self._model: Any = weakref.ref(model)
        self._context, self._calibration = context, calibration
        self._least = least or max(1, weights_in(model) // _MOST_PARTS)
        self._capture: Any = None
        self.is_fallback, self._is_fixed = bool(least), False

    def take(self, call: Call) -> Call:
        """With the name of its one output that is used, if the others would stand in a setting's way."""
        name = wanted_output() if self._context.options.changes_batches or self._context.int8_folder else None
        return Call(call.args, {**call.kwargs, WANTED: name}) if name and len(call.args) == 1 else call

    def form_of(self, work: Call) -> Hashable:
        """A model that has no graph in training, or without its cache, may have one otherwise."""
        types = tuple(map(type, (*work.args, *work.kwargs.values())))
        return torch.is_grad_enabled(), self._model().training, tuple(work.kwargs), types

    def run(self, work: Call) -> Any:
        if (capture := self._capture) is None:
            raise Unprepared
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        try:
            return capture.run(self._model(), *work)
        # A graph that fails within one of the model's `with` blocks never leaves it.
        except BaseException:
            torch.set_grad_enabled(modes[0])
            torch.set_autocast_enabled("cpu", modes[1])
            raise

    def prepare(self, work: Call) -> None:
        try:
            self._prepare(work)
        except NeedsFixedSizes:
            if self._is_fixed:
                raise
            self.is_fallback = self._is_fixed = True
            self._capture = new_capture(self._context, is_fixed=True)
            self._prepare(work)

    def _prepare(self, work: Call) -> None:
        context, model = self._context, self._model()
        if reason := context.obstacle_in_modes():
            raise Declined(reason)
        self._capture = capture = self._capture or (context.new_capture or new_capture)(context)
        # Compiling may take minutes, and makes much garbage.
        with undisturbed(), contextlib.nullcontext() if context.backend.compiles else without_collections():
            graph, inputs = capture.find(model, work) or capture.capture(model, work)
            if graph.is_ready(inputs):
                return
            shapes = [getattr(each, "shape", None) for each in inputs]
            context.prepared.add(repr((type(model).__name__, shapes)))
            found = filter(None, (capture.find(model, self.take(each)) for each in self._calibration))
            samples = [inputs, *(values for other, values in found if other is graph)]
            weights = {id(each) for each in (*model.parameters(), *model.buffers())}
            try:
                graph.prepare(samples, weights, task_of(model, work.kwargs.get(WANTED)))
            except Unconvertible as refusal:
                if any(isinstance(each, int) for each in inputs):
                    raise NeedsFixedSizes(str(refusal)) from refusal
                raise

    def drop(self, form: Hashable) -> None:
        self._capture, self._is_fixed = None, False

    def after_fork(self) -> None:
        if self._capture:
            self._capture.after_fork()

    def parts(self) -> list[tuple[Module, Engine[Any]]]:
        """Nothing could audit how the errors of several parts add up, so that is only for settings that keep fp32."""
        context = self._context
        if context.tolerance.is_lossy or not context.options.changes_kernels:
            return []
        parts = parts_of(self._model(), self._least)
        return [(part, GraphEngine(part, context, least=self._least)) for part in parts]
