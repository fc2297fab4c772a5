"""What stands before a module and decides, at each call, whether the module's own code runs."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_module

from tuner._runtime.backends.interface import Refusal, first_line
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.fast_path.context import Context

# `Module.compile()` puts its code here, and torch leaves it out of copies and pickles.
ATTRIBUTE = "_compiled_call_impl"
_TRACERS: tuple[Any, ...] = (
    torch.compiler.is_compiling,
    torch._C._get_tracing_state,
    torch._C._are_functorch_transforms_active,
    torch._C._len_torch_dispatch_stack,
)
_saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)


class StandIn:
    """It holds the module weakly, so that a model which the program drops is freed at once."""

    def __init__(self, host: Module, context: Context) -> None:
        earlier = vars(host).get(ATTRIBUTE)
        self._earlier: Any = earlier._earlier if isinstance(earlier, StandIn) else earlier
        self._host: Any = weakref.ref(host)
        self._context, self._name = context, type(host).__name__
        vars(host)[ATTRIBUTE] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._original(args, kwargs)
        # A shallow copy of the module's attributes brings this object along, and torch does not say who is calling.
        caller = sys._getframe(1).f_locals.get("self")
        if caller is not self._host() and isinstance(caller, Module):
            return caller._call_impl(*args, **kwargs)
        return self.serve(args, kwargs)

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """For the modules, such as RNNs, that pickle all their attributes."""
        return type(None), ()

    def _original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (self._earlier or self._host()._call_impl)(*args, **kwargs)

    def _must_step_aside(self) -> bool:
        """Tracers, transforms and hooks on all modules or saved tensors expect to see the model's own operators."""
        for is_tracing in _TRACERS:
            if is_tracing():
                return True
        if torch_module._has_any_global_hook() or _saved_tensor_hooks():
            self._context.fall_back(self._name, "it runs under activation checkpointing, or a hook on all modules")
            return True
        return self._context.is_bypassed or torch.autograd.forward_ad._current_level >= 0

    def _report(self, problem: Exception, more: str = "") -> None:
        reason = str(problem)
        if not isinstance(problem, (Refusal, WrongAnswer)):
            reason = f"the backend failed with {type(problem).__name__}: {first_line(problem)}"
        self._context.fall_back(self._name, reason + more, is_wrong_answer=isinstance(problem, WrongAnswer))
