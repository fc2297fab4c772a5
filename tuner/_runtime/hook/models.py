"""Puts the guarded fast path beside each model that the program calls, in trials and in production alike."""

from __future__ import annotations

import importlib.util
import sys
import threading
import weakref
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._runtime import api
from tuner._runtime.backends.support import denormals
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.backends.support.process import undisturbed
from tuner._runtime.backends.support.signals import is_from_signal_handler
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.graph_guard import multiplies_by_weights
from tuner._runtime.fast_path.guard import Guard
from tuner._runtime.fast_path.install import speed_up_update
from tuner._runtime.hook.events import Listener
from tuner._runtime.options import ModelOptions

_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def without_wrappers(model: Module) -> tuple[Module, Module]:
    """The module at which a guard can stand, and the one that computes. They differ if the program compiles it."""
    while isinstance(model, _PARALLEL):
        model = model.module
    return model, model._modules.get("_orig_mod") or model


class ModelSettings(Listener):
    def __init__(
        self, options: ModelOptions, tolerance: Tolerance, calls_of: Callable[[Module], list[Call]] = lambda _: []
    ) -> None:
        """`calls_of` gives the calls of a model that int8 is calibrated and judged on."""
        self._calls_of = calls_of
        self._context = Context(options, tolerance, trains=False)
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._is_loaded: bool | None = None

    def before_call(self, model: Any, call: Call) -> None:
        if model not in self._seen and self._is_in_charge():
            with self._lock:
                self._guard(model)
                self._seen.add(model)

    def before_backward(self, loss: Any) -> None:
        self._context.trains = True

    def after_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._seen and self._is_in_charge():
            self._seen.add(optimizer)
            speed_up_update(optimizer, self._context)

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
            print(f"tune: the model runs unchanged, since {backend.name} cannot be loaded: {cause}.", file=sys.stderr)
            return False
        return True

    def _guard(self, called: Any) -> None:
        context = self._context
        if context.options.flush_denormal:
            denormals.flush()
        if not isinstance(called, Module):
            return
        host, model = without_wrappers(called)
        if isinstance(model, (*_PARALLEL, torch.jit.ScriptModule)):
            if context.options.changes_calls:
                context.fall_back(type(model).__name__, "the program has already turned it into a graph")
        elif multiplies_by_weights(model) and context.options.needs_guard:
            Guard(model, context, host=host, calibration=self._calls_of(host) if context.int8_folder else ())
