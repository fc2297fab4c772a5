"""Puts the guarded fast path beside each model that the program calls, in trials and in production alike."""

from __future__ import annotations

import importlib.util
import sys
import weakref
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._runtime import api
from tuner._runtime.backends.support import denormals
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.backends.support.process import PREPARING, undisturbed
from tuner._runtime.backends.support.signals import is_from_signal_handler
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.install import speed_up_update
from tuner._runtime.fast_path.model_guard import guard_model
from tuner._runtime.fast_path.models import PARALLEL, multiplies_by_weights, without_wrappers
from tuner._runtime.fast_path.status import ORIGINAL, ModelStatus
from tuner._runtime.hook.events import Listener
from tuner._runtime.options import ModelOptions


class ModelSettings(Listener):
    def __init__(
        self, options: ModelOptions, tolerance: Tolerance, calls_of: Callable[[Module], list[Call]] = lambda _: []
    ) -> None:
        """`calls_of` gives the calls of a model that int8 is calibrated and judged on."""
        self._calls_of = calls_of
        self._context = Context(options, tolerance, trains=False)
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_loaded: bool | None = None
        self._why_unloaded: str | None = None

    def before_call(self, model: Any, call: Call) -> None:
        self._once_for(model, self._guard)

    def before_backward(self, loss: Any) -> None:
        self._context.trains = True

    def after_update(self, optimizer: Optimizer) -> None:
        self._once_for(optimizer, lambda own: speed_up_update(own, self._context))

    def _once_for(self, owner: Any, change: Callable[[Any], None]) -> None:
        """While another thread prepares, it is left for a later call."""
        if owner not in self._seen and PREPARING.acquire(blocking=False):
            try:
                if owner not in self._seen and self._is_in_charge():
                    change(owner)
                elif owner not in self._seen and self._why_unloaded and isinstance(owner, Module):
                    self._context.status.add(ModelStatus(type(owner).__name__, ORIGINAL, self._why_unloaded))
                self._seen.add(owner)
            finally:
                PREPARING.release()

    def _is_in_charge(self) -> bool:
        """A program that calls `tuner.apply` has said which models are meant."""
        if api.was_applied:
            return False
        if self._is_loaded is None:
            self._is_loaded = self._load_backend()
        return self._is_loaded

    def _load_backend(self) -> bool:
        backend = self._context.backend
        try:
            if backend.own_runtime and not importlib.util.find_spec(backend.name):
                raise ImportError("it is not installed")
            with self._context.setting_up(), undisturbed(imports=True):
                backend.load()
        # Beside a torch that it was not built for, IPEX exits.
        except (Exception, SystemExit) as error:
            if is_from_signal_handler(error):
                raise
            cause = str(error).partition("\n")[0].rstrip(".")
            self._why_unloaded = f"{backend.name} cannot be loaded: {cause}"
            print(f"tune: the model runs unchanged, since {self._why_unloaded}.", file=sys.stderr)
            return False
        return True

    def _guard(self, called: Any) -> None:
        context = self._context
        if context.options.flush_denormal:
            denormals.flush()
        if not isinstance(called, Module):
            return
        host, model = without_wrappers(called)
        if isinstance(model, (*PARALLEL, torch.jit.ScriptModule)):
            if context.options.changes_calls:
                context.leave_unchanged(type(model).__name__, "the program has already turned it into a graph")
        elif multiplies_by_weights(model) and context.options.needs_guard:
            guard_model(model, context, host=host, calibration=self._calls_of(host) if context.int8_folder else ())
