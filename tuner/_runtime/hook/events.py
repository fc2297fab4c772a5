"""Patches torch, to tell listeners of each model call, backward pass and optimizer step that the program makes."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tuner._runtime import api
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.backends.support.signals import is_from_signal_handler
from tuner._runtime.backends.support.streams import Stream


class Listener:
    """It hears only of what the program itself does, not of what happens inside that."""

    def before_call(self, model: Any, call: Call) -> None:
        """`model` is a module with weights, or a function that the program compiled."""

    def after_call(self, model: Any, call: Call, outputs: Any) -> None:
        """`outputs` is None if the call raised."""

    def before_backward(self, loss: Any) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def before_update(self, optimizer: Optimizer) -> None:
        pass

    def after_update(self, optimizer: Optimizer) -> None:
        pass


class _ThreadState(threading.local):
    is_in_backward = False
    # False for certain. True may be left from a step that raised, so `steps_under_way` has the last word.
    may_be_updating = False
    # If set, it sees each module that is called inside a model: the module, its arguments and its outputs.
    on_part: Callable[[Module, tuple[Any, ...], Any], None] | None = None

    def __init__(self) -> None:
        self.is_inside = isinstance(threading.current_thread(), Stream)


THREAD = _ThreadState()
_is_compiling, _is_tracing = torch.compiler.is_compiling, vars(torch.jit)["is_tracing"]
_ALL: list[Events] = []


def silence() -> None:
    """From now on, no listener hears anything."""
    for events in _ALL:
        events._listeners = ()


class Events:
    def __init__(self, listeners: Sequence[Listener], on_fault: Callable[[Exception], None]) -> None:
        """The listeners nest: the first to hear of a beginning is the last to hear of the end.

        What one of them raises goes to `on_fault` and not to the program, and none hears anything more.
        """
        self._listeners, self._on_fault = listeners, on_fault
        _ALL.append(self)
        self._is_model: weakref.WeakKeyDictionary[Module, bool] = weakref.WeakKeyDictionary()
        self._hidden_from_dynamo = False
        self._patch_calls()
        self._patch_compile()
        self._patch_backward()
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(lambda optimizer, *_: self._before_update(optimizer))
        optimizers.register_optimizer_step_post_hook(lambda optimizer, *_: self._after_update(optimizer))

    def _patch_calls(self) -> None:
        original = Module.__call__

        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if _is_compiling():
                return original(module, *args, **kwargs)
            if THREAD.is_inside or not self._has_weights(module):
                outputs = original(module, *args, **kwargs)
                if THREAD.on_part is not None:
                    self._tell(THREAD.on_part, module, args, outputs)
                return outputs
            return self._call(module, functools.partial(original, module), Call(args, kwargs))

        Module.__call__ = call  # type: ignore[method-assign]

    def _patch_compile(self) -> None:
        """The models inside a compiled function are never seen to be called, so the function stands for them."""
        original = torch.compile

        @functools.wraps(original)
        def compile_and_watch(*given: Any, **options: Any) -> Any:
            compiled = original(*given, **options)
            self._hide_from_dynamo()
            # With options alone it returns a decorator, which comes back here.
            if isinstance(compiled, Module) or not (given[0] if given else options.get("model")):
                return compiled

            @functools.wraps(compiled)
            def watched(*args: Any, **kwargs: Any) -> Any:
                if _is_compiling() or THREAD.is_inside:
                    return compiled(*args, **kwargs)
                return self._call(compiled, compiled, Call(args, kwargs))

            return watched

        torch.compile = compile_and_watch

    def _patch_backward(self) -> None:
        backward, grad = torch.autograd.backward, torch.autograd.grad

        @functools.wraps(backward)
        def watched_backward(*args: Any, **kwargs: Any) -> Any:
            return self._backward(backward, Call(args, kwargs))

        @functools.wraps(grad)
        def watched_grad(*args: Any, **kwargs: Any) -> Any:
            return grad(*args, **kwargs) if _is_compiling() else _inside(grad, Call(args, kwargs))

        torch.autograd.backward, torch.autograd.grad = watched_backward, watched_grad

    def _hide_from_dynamo(self) -> None:
        """A compiled training step would otherwise trace the listeners. Done late, since importing Dynamo is slow."""
        if not self._hidden_from_dynamo:
            self._hidden_from_dynamo = True
            for name in ("_backward", "_before_update", "_after_update"):
                setattr(self, name, torch.compiler.disable(getattr(self, name)))

    def _tell(self, hear: Callable[..., None], *args: Any) -> None:
        try:
            hear(*args)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self._listeners, THREAD.on_part = (), None
            self._on_fault(error)

    def _has_weights(self, module: Module) -> bool:
        """Losses and transforms are modules too. Frozen and int8 models hide their weights."""
        known = self._is_model.get(module)
        if known is None:
            known = self._is_model[module] = next(module.parameters(), None) is not None or any(
                isinstance(part, torch.jit.ScriptModule) or "quantized" in type(part).__module__
                for part in module.modules()
            )
        return known

    def _call(self, model: Any, run: Callable[..., Any], call: Call) -> Any:
        if api.is_applying or _is_tracing() or torch.utils.data.get_worker_info() is not None:
            return _inside(run, call)
        outputs, THREAD.is_inside = None, True
        try:
            for listener in self._listeners:
                self._tell(listener.before_call, model, call)
            try:
                outputs = call.on(run)
            finally:
                for listener in reversed(self._listeners):
                    self._tell(listener.after_call, model, call, outputs)
        finally:
            THREAD.is_inside = False
        return outputs

    def _backward(self, run: Callable[..., Any], call: Call) -> None:
        # Activation checkpointing makes a backward pass of its own, inside the program's.
        is_nested, listeners = THREAD.is_in_backward, () if THREAD.is_in_backward else self._listeners
        for listener in listeners:
            self._tell(listener.before_backward, call.args[0] if call.args else None)
        THREAD.is_in_backward = True
        try:
            _inside(run, call)
        finally:
            THREAD.is_in_backward = is_nested
        for listener in reversed(listeners):
            self._tell(listener.after_backward)

    def _before_update(self, optimizer: Optimizer) -> None:
        is_outermost = steps_under_way() <= 1
        THREAD.may_be_updating = True
        for listener in self._listeners if is_outermost else ():
            self._tell(listener.before_update, optimizer)

    def _after_update(self, optimizer: Optimizer) -> None:
        THREAD.may_be_updating = steps_under_way() > 1
        for listener in () if THREAD.may_be_updating else reversed(self._listeners):
            self._tell(listener.after_update, optimizer)


def steps_under_way() -> int:
    """In this thread. An optimizer's step may call another's, and torch tells nobody when one raises."""
    frame: Any = sys._getframe(1) if THREAD.may_be_updating else None
    count = 0
    while frame:
        count += frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        frame = frame.f_back
    return count


def _inside(run: Callable[..., Any], call: Call) -> Any:
    """A backward pass may compute parts of a model again, and those are not calls that the program made."""
    before, THREAD.is_inside = THREAD.is_inside, True
    try:
        return call.on(run)
    finally:
        THREAD.is_inside = before
