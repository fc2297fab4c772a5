"""Stands before a model's fast path, and lets only checked kinds of call through."""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.utils import _pytree as pytree

from tuner._backends.interface import OutOfScope, Refusal, Runner
from tuner._backends.support import denormals
from tuner._backends.support.calls import Call, is_opaque
from tuner._worker.fast_path.builder import Builder
from tuner._worker.fast_path.check import CannotCopy, ChangesItself, WrongAnswer
from tuner._worker.fast_path.context import Context
from tuner._worker.fast_path.kinds import is_supported, kind_of
from tuner._worker.fast_path.watch import GUARD_ATTRIBUTE, has_hooks

# Enough for every length of a text model at several batch sizes.
_MOST_KINDS = 4096
# A backend that runs the model's own Python holds for all shapes once this many have passed.
_SHAPES_TO_CHECK = 4
# An argument that differs at each call, such as a step number, would have every call checked.
_MOST_SIGNATURES = 64
# A model that changes more often than this would spend its time being prepared.
_MOST_PREPARATIONS = 8
# After this many, it is the kind of call that cannot be checked, not one bad input.
_MOST_FAILED_CHECKS = 3
# A model that still changes itself after this many checks is not just setting itself up.
_MOST_POSTPONED = 3
_is_compiling = torch.compiler.is_compiling
_is_tracing = torch._C._get_tracing_state
_is_transformed = torch._C._are_functorch_transforms_active


class _Routes:
    """The verdict on each kind of call, for one state of the model. None runs the original."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.by_kind: dict[Any, Runner | None] = {}
        self.any_shape: dict[Any, Runner] = {}
        self.failed_checks: Counter[Any] = Counter()
        self.shapes_passed: Counter[Any] = Counter()


class Guard:
    """It sits where `Module.compile()` puts its code, which torch leaves out of copies and pickles."""

    def __init__(self, model: Module, context: Context, *, is_part: bool = False, host: Module | None = None) -> None:
        """`host` is the module that is called, if that is a wrapper around the model."""
        host = model if host is None else host
        earlier = vars(host).get(GUARD_ATTRIBUTE)
        self._original: Runner = earlier._original if isinstance(earlier, Guard) else earlier or host._call_impl
        self._model, self._context, self._is_part = model, context, is_part
        self._routes: dict[tuple[bool, bool], _Routes] = {}
        self._preparations = 0
        # How many checks were put off, to let the original set itself up.
        self.postponed = 0
        self._is_off = not context.options.changes_calls
        self._flushed = threading.local() if context.options.flush_denormal else None
        vars(host)[GUARD_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """For the modules, such as RNNs, that pickle all their attributes."""
        return type(None), ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or _is_tracing() or _is_transformed() or self._context.is_bypassed:
            return self._original(*args, **kwargs)
        runner, began = self.route(args, kwargs), time.perf_counter()
        try:
            return (runner or self._original)(*args, **kwargs)
        except OutOfScope:
            self._context.fall_back(self._model, "its graph does not hold for the values of a call")
            return self._original(*args, **kwargs)
        except RuntimeError:
            # An unchecked shape can break a `view`. A call that may have changed something cannot be made again.
            if runner is None or self._model.training or any(map(is_opaque, pytree.tree_leaves((args, kwargs)))):
                raise
            outputs = self._original(*args, **kwargs)
            self._context.fall_back(self._model, "the backend failed on one of its calls")
            return outputs
        finally:
            if not self._is_part:
                self._context.all_seconds += time.perf_counter() - began

    def route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Runner | None:
        """The checked runner for this call, or None for the original."""
        if self._flushed is not None and not vars(self._flushed):
            # Each of a server's threads has a mode, and OpenMP threads, of its own.
            denormals.flush()
            self._flushed.done = True
        if self._is_off:
            return None
        needs_gradients, shapes = torch.is_grad_enabled(), []  # type: ignore[var-annotated]
        modes = needs_gradients, torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        signature = modes, kind_of(args, shapes), kind_of(kwargs, shapes) if kwargs else None
        state = needs_gradients or self._context.trains, self._model.training
        routes, kind = self._routes.get(state), (signature, *shapes)
        if routes is not None and not routes.builder.watch.changed():
            runner = routes.by_kind.get(kind, routes)
            if runner is not routes:
                return runner  # type: ignore[return-value]
            if signature in routes.any_shape:
                return routes.any_shape[signature]
        # Activation checkpointing must not take the check's tensors for those of the caller's forward pass.
        with self._context.lock, torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            return self._decide(state, kind, Call(args, kwargs))

    def _decide(self, state: tuple[bool, bool], kind: Any, call: Call) -> Runner | None:
        context, signature = self._context, kind[0]
        live = state[0] or any(module.training for module in self._model.modules() if hasattr(module, "training"))
        routes = self._routes.get(state)
        if routes is None or routes.builder.watch.changed():
            self._preparations += 1
            if self._preparations > _MOST_PREPARATIONS:
                self._turn_off("it keeps changing")
                return None
            routes = self._routes[state] = _Routes(Builder(self._model, context, self._guard_twin, live=live))
        if kind in routes.by_kind or self._is_off:
            return routes.by_kind.get(kind)
        if len(routes.by_kind) >= _MOST_KINDS or (
            signature not in routes.shapes_passed and len(routes.shapes_passed) >= _MOST_SIGNATURES
        ):
            context.fall_back(self._model, "it is called in too many ways to check each")
            return None
        # The check's own calls are no evidence of what serves the program.
        runner, record = None, (context.fast_seconds, context.all_seconds, dict(context.used))
        began, earlier_setup = time.monotonic(), context.setup_seconds
        try:
            self._require_possible(signature, live=live)
            runner = routes.builder.runner_for(call)
        except CannotCopy as refusal:
            # Hugging Face's classifiers note their kind of loss at the first call.
            if isinstance(refusal, ChangesItself) and not context.is_gated and self.postponed < _MOST_POSTPONED:
                self.postponed += 1
                return None
            self._turn_off(str(refusal), try_parts=True)
            return None
        except Refusal as refusal:
            context.fall_back(self._model, str(refusal))
            if isinstance(refusal, WrongAnswer):
                context.wrong_answer = context.wrong_answer or str(refusal)
        # The model's own code refuses this call. The original will say so, and the next call may be a good one.
        except Exception as error:
            context.fall_back(self._model, f"a call could not be checked, after {type(error).__name__}")
            routes.failed_checks[kind] += 1
            if routes.failed_checks[kind] < _MOST_FAILED_CHECKS:
                return None
        finally:
            context.fast_seconds, context.all_seconds, context.used = record
            context.setup_seconds = earlier_setup + time.monotonic() - began
        routes.by_kind[kind] = runner
        routes.shapes_passed[signature] += 1 if runner else -_MOST_KINDS
        if runner and not context.backend.captures and routes.shapes_passed[signature] >= _SHAPES_TO_CHECK:
            routes.any_shape[signature] = runner
        return runner

    def _require_possible(self, signature: Any, *, live: bool) -> None:
        if not is_supported(signature):
            raise Refusal("its inputs are not dense tensors on the CPU")
        runs_its_python = self._context.backend.trains and self._context.options.dtype == "fp32"
        if torch.is_autocast_enabled("cpu") and not runs_its_python:
            raise Refusal("the caller has autocast on")
        if live and (not self._context.backend.trains or self._context.options.dtype == "int8"):
            raise Refusal("that is for inference, so call it in eval mode and under torch.no_grad()")
        if has_hooks(self._model):
            raise CannotCopy("it has hooks")

    def _turn_off(self, reason: str, *, try_parts: bool = False) -> None:
        """The whole can no longer be checked, so its parts are tried only where their errors cannot add up."""
        self._is_off, self._routes = True, {}
        has_parts = try_parts and not self._context.options.is_lossy and self._guard_parts(self._model)
        self._context.fall_back(self._model, f"{reason}; its parts still take it" if has_parts else reason)

    def _guard_parts(self, model: Module) -> bool:
        parts = list(_parts_of(model))
        for part in parts:
            Guard(part, self._context, is_part=True)
        return bool(parts)

    def _guard_twin(self, twin: Module) -> bool:
        """sentence-transformers calls its encoder's `forward` itself. In a twin, that too can lead to the guard."""
        has_parts = self._guard_parts(twin)
        for name, part in twin._modules.items():
            if part is not None and GUARD_ATTRIBUTE in vars(part) and list(_parts_of(part)):
                twin._modules[name] = _with_guarded_forward(part)
        return has_parts


def _with_guarded_forward(part: Module) -> Module:
    """A second object with the same attributes, since the guard needs the first one's `forward` as it is."""
    guard, cls = vars(part)[GUARD_ATTRIBUTE], type(part)
    forward = functools.wraps(cls.forward)(lambda self, /, *args, **kwargs: guard(*args, **kwargs))
    front: Module = object.__new__(type(cls.__name__, (cls,), {"forward": forward, "__module__": cls.__module__}))
    object.__setattr__(front, "__dict__", vars(part))
    return front


def _parts_of(model: Module) -> Iterator[Module]:
    """The children that multiply by a weight. A list of modules is never called, so its members count."""
    for child in model.children():
        if type(child).forward is Module.forward:
            yield from _parts_of(child)
        elif multiplies_by_weights(child):
            yield child


def multiplies_by_weights(module: Module) -> bool:
    """Only then has a fast path anything to gain."""
    is_exempt = isinstance(module, (torch.jit.ScriptModule, torch.nn.Embedding))
    return not is_exempt and any(weight.dim() > 1 for weight in module.parameters())
