"""Gives a module's calls to their graphs. Where a module has none, its own code runs and its parts are tried."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import Call, tensors_in
from tuner._runtime.backends.support.process import PREPARING, undisturbed
from tuner._runtime.backends.support.signals import is_from_signal_handler
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.fast_path.audit import Slower
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.graph import Audited, Declined, Unprepared
from tuner._runtime.fast_path.stand_in import ATTRIBUTE, StandIn
from tuner._runtime.fast_path.task import task_of
from tuner._runtime.fast_path.wanted import WANTED, wanted_output

# A call that fails both ways is bad input. After this many in a row, no more graphs are prepared.
_MOST_FAILED_PREPARATIONS = 4
_MOST_REFUSED_FORMS = 4
# Each part takes seconds to prepare, so one with less than an even share among this many is not worth it.
_MOST_PARTS = 64


class GraphGuard(StandIn):
    def __init__(
        self, model: Module, context: Context, host: Module, calibration: Sequence[Call] = (), least: int = 0
    ) -> None:
        """`host` is the module that is called: the model, or the wrapper in which the program has compiled it.

        A part needs at least `least` weights to be tried.
        """
        super().__init__(host, context)
        self._model: Any = weakref.ref(model)
        self._name, self._calibration = type(model).__name__, calibration
        self._capture: Any = None
        self._least = least or max(1, _weights_in(model) // _MOST_PARTS)
        self._failed_preparations, self._is_off = 0, False
        self._refused_forms: set[Any] = set()

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._may_serve(args, kwargs):
            return self._original(args, kwargs)
        began = time.perf_counter()
        outputs, problem = attempt(lambda: self._by_graph(*self._narrowed(Call(args, kwargs))))
        if problem is None:
            return outputs
        if isinstance(problem, Audited):
            return self._audited(problem, Call(args, kwargs), time.perf_counter() - began)
        return self._original(args, kwargs) if isinstance(problem, Declined) else self._after(problem, args, kwargs)

    def prepare(self, call: Call) -> None:
        """Makes ready for this call, without making it. What stands in the way is left for the call itself."""
        if self._may_serve(*call):
            try:
                self._prepare(self._narrowed(call))
            except Declined:
                return
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                self._leave(error, call, has_parts=not _is_final(error) and bool(self._guard_parts()))

    def _narrowed(self, call: Call) -> Call:
        """The call with the name of its one output that is used, if the others would stand in a setting's way."""
        name = wanted_output() if self._context.options.skip_padding or self._context.int8_folder else None
        return Call(call.args, {**call.kwargs, WANTED: name}) if name and len(call.args) == 1 else call

    def _may_serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._must_step_aside() or self._is_off:
            return False
        return not self._refused_forms or self._form_of(Call(args, kwargs)) not in self._refused_forms

    def _form_of(self, call: Call) -> Any:
        """A model that has no graph in training, or without its cache, may have one otherwise."""
        types = tuple(map(type, (*call.args, *call.kwargs.values())))
        return torch.is_grad_enabled(), self._model().training, tuple(call.kwargs), types

    def _by_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        try:
            if self._capture is not None:
                try:
                    return self._capture.run(self._model(), args, kwargs)
                except Unprepared:
                    pass
            self._prepare(Call(args, kwargs))
            return self._capture.run(self._model(), args, kwargs)
        # Another thread has changed the model in the meantime.
        except Unprepared:
            raise Declined from None
        # A graph that fails within one of the model's `with` blocks never leaves it.
        except BaseException:
            torch.set_grad_enabled(modes[0])
            torch.set_autocast_enabled("cpu", modes[1])
            raise

    def _prepare(self, call: Call) -> None:
        context, began = self._context, time.monotonic()
        has_given_up = self._failed_preparations >= _MOST_FAILED_PREPARATIONS
        if reason := obstacle_in_modes(context) or ("its calls kept raising while it was prepared" * has_given_up):
            context.fall_back(self._name, reason)
            raise Declined
        # While one thread prepares, the others go on with the original.
        if not PREPARING.acquire(blocking=False):
            raise Declined
        try:
            with context.setting_up():
                self._capture_and_prepare(self._model(), call)
            self._failed_preparations = 0
        except Exception as error:
            self._failed_preparations += not isinstance(error, Declined)
            raise
        finally:
            context.prepare_seconds += time.monotonic() - began
            PREPARING.release()

    def _capture_and_prepare(self, model: Module, call: Call) -> None:
        context, options = self._context, self._context.options
        with undisturbed(imports=True):
            # Importing Dynamo takes seconds, which a model that needs no graph is spared.
            from tuner._runtime.fast_path.capture import Capture
        with undisturbed():
            self._capture = self._capture or Capture(context)
            graph, inputs = self._capture.find(model, call) or self._capture.capture(model, call)
            if graph.is_ready(inputs):
                return
            # The other options find the same entries in the caches, and would make a first start seem quick.
            shapes = [getattr(each, "shape", None) for each in inputs]
            context.prepared.append(repr((self._name, shapes, options.backend, options.dtype)))
            found = filter(None, (self._capture.find(model, self._narrowed(each)) for each in self._calibration))
            samples = [inputs, *(values for other, values in found if other is graph)]
            weights = {id(each) for each in (*model.parameters(), *model.buffers())}
            graph.prepare(samples, weights, task_of(model, call.kwargs.get(WANTED)))

    def _audited(self, audit: Audited, call: Call, fast_seconds: float) -> Any:
        given = tensors_in(call)
        began = time.perf_counter()
        outputs = self._original(*call)
        seconds = time.perf_counter() - began
        old = set(map(id, given))
        new = {id(tensor): tensor for tensor in tensors_in(outputs) if id(tensor) not in old}
        try:
            audit.finish(list(new.values()), fast_seconds, seconds)
        except Exception as problem:
            if is_from_signal_handler(problem):
                raise
            self._leave(problem, call, has_parts=False)
        return outputs

    def _after(self, problem: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the call with the module's own code. If that raises too, the call was at fault and not the backend."""
        if _is_final(problem):
            self._leave(problem, Call(args, kwargs), has_parts=False)
            return self._original(args, kwargs)
        # Bad input raises in the graph again and again, and must not have the parts prepared each time.
        parts = self._guard_parts() if isinstance(problem, Refusal) else []
        try:
            outputs = self._original(args, kwargs)
        except BaseException:
            for part, earlier in parts:
                vars(part)[ATTRIBUTE] = earlier
            raise
        self._leave(problem, Call(args, kwargs), has_parts=bool(parts or self._guard_parts()))
        return outputs

    def _leave(self, problem: Exception, call: Call, *, has_parts: bool) -> None:
        self._refused_forms.add(self._form_of(call))
        self._is_off = isinstance(problem, WrongAnswer) or len(self._refused_forms) >= _MOST_REFUSED_FORMS
        self._capture, self._failed_preparations = None, 0
        self._report(problem, "; its parts still take it" * has_parts)

    def _guard_parts(self) -> list[tuple[Module, Any]]:
        """Nothing could audit how the errors of several parts add up, so that is only for settings that keep fp32."""
        if not self._context.options.changes_kernels:
            return []
        if self._context.tolerance.is_lossy or self._earlier or self._host() is not self._model():
            return []
        parts = [(part, vars(part).get(ATTRIBUTE)) for part in _parts_of(self._model(), self._least)]
        for part, earlier in parts:
            if not isinstance(earlier, StandIn):
                GraphGuard(part, self._context, part, least=self._least)
        return parts


def attempt(fast_path: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """Its outputs, or what it raised. The original can then run outside the handler, and raise without that context."""
    try:
        return fast_path(), None
    except Declined as declined:
        return None, declined.with_traceback(None)
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        return None, error.with_traceback(None)


def _is_final(problem: Exception) -> bool:
    """The audit has seen both ways work, and the model's parts would do no better."""
    return isinstance(problem, (WrongAnswer, Slower))


def obstacle_in_modes(context: Context) -> str | None:
    """Why this thread's calls cannot take the fast path just now, if they cannot."""
    backend, dtype = context.backend, context.options.dtype
    if torch.is_autocast_enabled("cpu") and not (backend.trains and dtype == "fp32"):
        return "the caller has autocast on"
    if (torch.is_grad_enabled() or context.trains) and (not backend.trains or dtype == "int8"):
        return "that is for inference, so call it in eval mode and under torch.no_grad()"
    return None


def _parts_of(model: Module, least: int) -> Iterator[Module]:
    """A list of modules is never called, so its members count."""
    for child in model.children():
        if type(child).forward is Module.forward:
            yield from _parts_of(child, least)
        elif _weights_in(child) >= least:
            yield child


def multiplies_by_weights(module: Module) -> bool:
    """Only then has a fast path anything to gain. A lazy layer's weights have no shape yet."""
    return _weights_in(module) > 0 or any(map(is_lazy, module.parameters()))


def _weights_in(module: Module) -> int:
    """How many numbers it multiplies by."""
    if isinstance(module, torch.jit.ScriptModule):
        return 0
    layers = [each for each in module.modules() if not isinstance(each, (torch.nn.Embedding, torch.nn.EmbeddingBag))]
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    return sum(weight.numel() for weight in weights if not is_lazy(weight) and weight.dim() > 1)
