"""Finds the fastest way that passes its check for each kind of call, preparing the backend where it must."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch.nn import Module

from tuner._backends.interface import OutOfScope, Refusal, Runner, Source
from tuner._backends.support.calls import Call, convert_tensors, tensors_in
from tuner._backends.support.twin import REDUCED, twin_of, use_channels_last, use_linear_layers
from tuner._worker.fast_path.check import Check, WrongAnswer
from tuner._worker.fast_path.context import Context
from tuner._worker.fast_path.watch import Watch

# Each capture holds a copy of the weights and takes seconds.
_MOST_CAPTURES = 8
_REDUCED_DTYPES = frozenset(REDUCED.values())


def as_the_original_returns(tensor: torch.Tensor) -> torch.Tensor:
    return _in_plain_layout(tensor.float() if tensor.dtype in _REDUCED_DTYPES else tensor)


def _in_plain_layout(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if tensor.layout is torch.strided else tensor


class FastRunner:
    """A backend's runner, with its outputs converted back and its time counted."""

    def __init__(self, runner: Runner, context: Context) -> None:
        self._runner, self._context = runner, context
        self._convert = as_the_original_returns if context.options.dtype in REDUCED else _in_plain_layout

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        outputs = convert_tensors(self._convert, self._runner(*args, **kwargs))
        self._context.fast_seconds += time.perf_counter() - began
        self._context.used[id(self)] = self._runner
        return outputs


class Builder:
    """It serves a model for as long as `watch` sees no change."""

    def __init__(self, model: Module, context: Context, guard_parts: Callable[[Module], bool], *, live: bool) -> None:
        self._model, self._context, self._guard_parts, self._live = model, context, guard_parts, live
        self.watch = Watch(model, weights=not live)
        self._runners: list[Runner] = []
        self._examples: list[Call] = []
        self._refusal: Refusal | None = None
        self._by_parts: Runner | None = None

    def runner_for(self, call: Call) -> Runner:
        """Raises `Refusal` if there is none."""
        if self._context.skips_one_check:
            self._context.skips_one_check = False
            return self._new_runner(call, None)
        check = Check(self._model, call, self._context, live=self._live)
        try:
            return self._whole(call, check)
        except WrongAnswer:
            raise
        except Refusal as refusal:
            if self._by_parts is None:
                twin = self._twin()
                if not self._guard_parts(twin):
                    raise
                self._by_parts = twin
            self._context.fall_back(self._model, f"{refusal}; its parts still take it")
        # Each part is checked by its own guard, but their errors add up.
        check.passes(self._by_parts, is_new=False)
        return self._by_parts

    def _whole(self, call: Call, check: Check) -> Runner:
        captures = self._context.backend.captures
        if check.needs_python and not self._live and (captures or self._context.backend.compiles):
            raise Refusal(check.needs_python)
        for runner in self._runners:
            # Another capture may hold where this one does not.
            with contextlib.suppress(*[Refusal] * captures), _as_refusal():
                check.passes(runner, is_new=False)
                return runner
        if len(self._examples) >= (_MOST_CAPTURES if captures else 1):
            raise self._refusal or Refusal(f"its calls would need more than {_MOST_CAPTURES} graphs")
        return self._new_runner(call, check)

    def _new_runner(self, call: Call, check: Check | None) -> Runner:
        began = time.monotonic()
        try:
            with _as_refusal():
                runner = self._prepare(call)
                if check:
                    check.passes(runner, is_new=True)
        except Refusal as refusal:
            self._refusal = refusal
            raise
        finally:
            self._context.prepare_seconds += time.monotonic() - began
        self._runners.append(runner)
        return runner

    def _prepare(self, call: Call) -> Runner:
        context, options, earlier = self._context, self._context.options, list(self._examples)
        shapes = [tensor.shape for tensor in (*self._model.parameters(), *tensors_in(call))]
        # The other options find the same entries in the caches, and would make a first start seem quick.
        built = options.backend, options.dtype, options.static_cache
        context.prepared.append(repr((type(self._model).__qualname__, shapes, built, self._live)))
        # What is made in inference mode cannot be used outside it.
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
            self._examples.append(call.copied())
            twin = self._twin()
            if not self._live and (options.dtype != "fp32" or options.backend != "eager"):
                use_linear_layers(twin)
            if options.channels_last and not context.backend.chooses_memory_format:
                use_channels_last(twin, live=self._live)
            calibration = context.calibration if self._model is context.root() else []
            source = Source(twin, self._examples[-1], options.dtype, self._live, earlier, calibration)
            return FastRunner(context.backend.prepare(source), context)

    def _twin(self) -> Module:
        """Frozen weights get parameters of their own over the same memory, which a backend may then replace."""
        with torch.inference_mode(False):
            return twin_of(self._model, None if self._live else _ordinary)


def _ordinary(weight: torch.Tensor) -> torch.Tensor:
    return weight.clone() if weight.is_inference() else weight


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    """The original has just run this call, so whatever goes wrong here is the backend's doing."""
    try:
        yield
    except Refusal:
        raise
    except OutOfScope as error:
        raise Refusal("its graph does not hold for this call") from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:160].rstrip(".")
        raise Refusal(f"the backend failed with {type(error).__name__}: {cause}") from error
