"""What stands before a module and decides, at each call, whether the module's own code runs."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_module

from tuner._runtime.backends.support.calls import Call
from tuner._runtime.fast_path.context import Context

# `Module.compile()` puts its code here, and torch leaves it out of copies and pickles.
ATTRIBUTE = "_compiled_call_impl"


class StandIn:
    """It holds the module weakly, so that a model which the program drops is freed at once."""

    def __init__(self, host: Module, context: Context, name: str) -> None:
        earlier = vars(host).get(ATTRIBUTE)
        self._earlier: Any = earlier._earlier if isinstance(earlier, StandIn) else earlier
        self._host: Any = weakref.ref(host)
        self._context, self._name = context, name
        vars(host)[ATTRIBUTE] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return (self._earlier or self._host()._call_impl)(*args, **kwargs)
        # A shallow copy of the module's attributes brings this object along, and torch does not say who is calling.
        caller = sys._getframe(1).f_locals.get("self")
        if caller is not self._host() and isinstance(caller, Module):
            return caller._call_impl(*args, **kwargs)
        return self.serve(Call(args, kwargs))

    def serve(self, call: Call) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """For the modules, such as RNNs, that pickle all their attributes."""
        return type(None), ()

    def _original(self, call: Call) -> Any:
        return (self._earlier or self._host()._call_impl)(*call.args, **call.kwargs)

    def _is_compiled(self) -> bool:
        """Whether the program has had torch compile the module."""
        return bool(self._earlier) or "_orig_mod" in self._host()._modules

    def _must_step_aside(self) -> bool:
        """Tracers, transforms and hooks on all modules or saved tensors expect to see the model's own operators."""
        native = torch._C
        if torch.compiler.is_compiling() or native._get_tracing_state():
            return True
        if native._are_functorch_transforms_active() or native._len_torch_dispatch_stack():
            return True
        if torch_module._has_any_global_hook() or native._autograd._top_saved_tensors_default_hooks(False):
            self._context.fall_back(self._name, "it runs under activation checkpointing, or a hook on all modules")
            return True
        return self._context.is_bypassed or torch.autograd.forward_ad._current_level >= 0
