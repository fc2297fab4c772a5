"""Finds the steps of an unmodified script: optimizer steps or, without an optimizer, top-level forward calls."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import os
import sys
import threading
import weakref
from importlib.machinery import ModuleSpec
from typing import Any

from tuner._worker.protocol import WorkFacts
from tuner._worker.step_control import StepControl


def install() -> None:
    sys.meta_path.insert(0, _TorchWatcher())


class _TorchWatcher:
    """Waits for the script to import torch itself, so that what it sets before that still counts."""

    _searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                _StepFinder(module)

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


class _StepFinder:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._control: StepControl | None = None
        self._active = True
        self._has_optimizer = self._ran_backward = False
        self._lead_optimizer: Any = None
        self._stepped_since_lead: set[int] = set()
        self._samples = 0
        self._overrides: list[str] = []
        self._is_model: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._inside = threading.local()
        self._lock = threading.RLock()
        self._wrap_forward()
        self._before(torch.optim.Optimizer, "__init__", self._on_optimizer)
        self._before(torch.autograd, "backward", self._on_backward)
        self._before(torch, "set_num_threads", self._on_set_num_threads)
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(self._on_optimizer_step)
        os.register_at_fork(after_in_child=self._on_fork)
        atexit.register(self._on_exit)

    @staticmethod
    def _before(owner: Any, name: str, notice: Any) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def noticed(*args: Any, **kwargs: Any) -> Any:
            notice(*args)
            return original(*args, **kwargs)

        setattr(owner, name, noticed)

    def _wrap_forward(self) -> None:
        original, inside = self._torch.nn.Module.__call__, self._inside
        is_compiling = self._torch.compiler.is_compiling

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or getattr(inside, "forward", False):
                return original(module, *args, **kwargs)
            inside.forward = True
            try:
                outputs = original(module, *args, **kwargs)
            finally:
                inside.forward = False
            self._on_forward(module, [args, kwargs])
            return outputs

        self._torch.nn.Module.__call__ = call

    def _on_forward(self, module: Any, inputs: Any) -> None:
        if not self._active or self._torch.jit.is_tracing() or not self._counts_as_model(module):
            return
        if not self._has_optimizer:
            self._step(self._batch_of(inputs) or 1)
        elif self._torch.is_grad_enabled():
            self._samples += self._batch_of(inputs)

    def _counts_as_model(self, module: Any) -> bool:
        """Losses and transforms are modules too, but have no weights. Frozen and int8 models hide theirs."""
        if module not in self._is_model:
            self._is_model[module] = next(module.parameters(), None) is not None or any(
                isinstance(part, self._torch.jit.ScriptModule) or "quantized" in type(part).__module__
                for part in module.modules()
            )
        return self._is_model[module]

    def _batch_of(self, value: Any) -> int:
        if isinstance(value, self._torch.Tensor):
            return int(value.shape[0]) if value.dim() > 1 else 0
        items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
        return next(filter(None, map(self._batch_of, items)), 0)

    def _on_optimizer(self, *_: object) -> None:
        self._has_optimizer = True

    def _on_backward(self, *_: object) -> None:
        self._ran_backward = True

    def _on_set_num_threads(self, threads: int) -> None:
        caller = sys._getframe(2)
        where = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        self._overrides = [f"torch.set_num_threads({threads}) at {where}"]

    def _on_optimizer_step(self, optimizer: Any, *_: object) -> None:
        # With several optimizers, as in a GAN, a step is one round of them all. One that laps the lead replaces it.
        if self._lead_optimizer is None or id(optimizer) in self._stepped_since_lead:
            self._lead_optimizer = optimizer
        self._stepped_since_lead.add(id(optimizer))
        if self._active and optimizer is self._lead_optimizer:
            self._stepped_since_lead.clear()
            samples, self._samples = self._samples, 0
            self._step(samples or 1)

    def _step(self, samples: int) -> None:
        with self._lock:
            if self._control is None:
                if self._torch.utils.data.get_worker_info() is not None:
                    return
                try:
                    self._control = StepControl(self._facts, lambda: None)
                except (OSError, KeyError):
                    # Another process of this instance reports its steps.
                    self._active = False
                    return
            try:
                self._control.step_done(samples)
            except ConnectionError:
                self._active = False

    def _facts(self) -> WorkFacts:
        return WorkFacts(self._has_optimizer or self._ran_backward, overrides=self._overrides)

    def _on_fork(self) -> None:
        self._active = self._active and self._control is None

    def _on_exit(self) -> None:
        if self._active and self._control is not None:
            with contextlib.suppress(ConnectionError):
                self._control.end()
