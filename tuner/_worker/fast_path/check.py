"""Runs one call both ways, on copies, so that neither the model nor the caller's arguments are touched."""

from __future__ import annotations

import contextlib
import math
import pickle
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn import Module
from torch.utils import _pytree as pytree

from tuner._backends.interface import OutOfScope, Refusal, Runner
from tuner._backends.support.calls import Call, is_opaque, tensors_in
from tuner._worker.fast_path import distance, probes
from tuner._worker.fast_path.context import Context
from tuner._worker.fast_path.isolation import Attributes, isolated
from tuner._worker.fast_path.watch import Watch

# The relative size of one rounding. For fp32 it stands for a sum taken in another order.
ROUNDING = {"fp32": 2.0**-20, "bf16": 2.0**-8, "fp16": 2.0**-11}
# Rounding the weights alone misses the rounding of every activation, so a backend may be this many times as far off.
BEYOND_ROUNDING = 3
# Gradients that are this many times too large or too small were lost or overflowed.
_GRADIENT_RATIO = 2


class WrongAnswer(Refusal):
    """The fast path ran, and its answer was not the original's."""


class CannotCopy(Refusal):
    """A copy of the model would not behave as the model does."""


class ChangesItself(CannotCopy):
    """It did in this call, and may not in the next."""


@dataclass(frozen=True)
class _Outcome:
    outputs: list[Any]
    gradient_norm: float | None
    # The output tensors themselves.
    tensors: list[torch.Tensor]

    def shares_memory(self, other: _Outcome) -> list[bool]:
        return [a.numel() > 0 and a.data_ptr() == b.data_ptr() for a, b in zip(self.tensors, other.tensors)]


@contextlib.contextmanager
def buffers_restored(model: Module) -> Iterator[None]:
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        # Through `.data`, since a backward pass that is still to come may have saved them.
        for buffer, value in saved:
            buffer.data.copy_(value)


def rounded(weight: torch.Tensor, dtype: str) -> torch.Tensor:
    """The weight, moved as if by one rounding."""
    noise = torch.rand(weight.shape, generator=torch.Generator().manual_seed(weight.numel())) * 2 - 1
    return (weight * (1 + ROUNDING[dtype] * noise)).to(weight.dtype) if weight.is_floating_point() else weight


class Check:
    def __init__(self, model: Module, call: Call, context: Context, *, live: bool) -> None:
        self._model, self._call, self._context, self._live = model, call, context, live
        self._reference = isolated(model, live=live)
        watch, given = Watch(self._reference, weights=not live), call.copied()
        before = list(zip(tensors_in(given), tensors_in(call)))
        attributes = Attributes(self._reference)
        # Why a graph would not do what the model's Python does, if it would not.
        self.needs_python: str | None = None
        with self._noting_nested_encoders():
            self._expected = self._run(self._reference, given)
        if watch.changed() or attributes.changed():
            raise ChangesItself("it changes its own attributes or weights as it runs")
        # A static cache is written to and handed back, so what is written is compared with the outputs.
        compared = set(map(id, self._expected.tensors)) - set(map(id, pytree.tree_leaves(tuple(given))))
        before = [(now, then) for now, then in before if id(now) not in compared]
        if not all(now.equal(then) or then.isnan().any() for now, then in before if now.shape == then.shape):
            raise CannotCopy("it writes to its input tensors")
        for leaf in filter(is_opaque, self._expected.outputs):
            raise CannotCopy(f"its output holds a {type(leaf).__name__}, which cannot be compared")

    def passes(self, runner: Runner, *, is_new: bool) -> None:
        """Raises if it does not. A new runner was made from this very call, so it must pass on another too."""
        got, tolerance = self._run(runner, self._call.copied()), self._context.tolerance
        error = distance.error(got.outputs, self._expected.outputs)
        is_noisy = self._live or torch.is_autocast_enabled("cpu")
        if not error <= tolerance and not (is_noisy and error <= BEYOND_ROUNDING * self._rounding_error):
            raise WrongAnswer(
                f"its outputs moved {error:.2%} from the original's, past the tolerance of {tolerance:.2%}"
            )
        if expected := self._expected.gradient_norm:
            ratio = (got.gradient_norm or 0) / expected
            if not 1 / _GRADIENT_RATIO < ratio < _GRADIENT_RATIO:
                raise WrongAnswer(f"its gradients were {ratio:.2g} times the size of the original's")
        if is_new and not self._live:
            self._follows_its_input(runner, got)

    def _follows_its_input(self, runner: Runner, first: _Outcome) -> None:
        probe = probes.scaled(self._call)
        try:
            expected = self._run(self._reference, probe.copied())
        # A made-up input may be one that the model refuses, in any way.
        except Exception:
            return
        with contextlib.suppress(OutOfScope):
            got = self._run(runner, probe)
            error = distance.variation_error([first.outputs, got.outputs], [self._expected.outputs, expected.outputs])
            is_exact = not (self._context.options.is_lossy or torch.is_autocast_enabled("cpu"))
            if not error <= distance.MOST_VARIATION_ERROR or (
                is_exact and not distance.error(got.outputs, expected.outputs) <= self._context.tolerance
            ):
                raise WrongAnswer("on another input, its outputs did not follow the original's")
            if sum(got.shares_memory(first)) > sum(expected.shares_memory(self._expected)):
                raise Refusal("the backend hands out the same memory at each call")

    @contextlib.contextmanager
    def _noting_nested_encoders(self) -> Iterator[None]:
        """torch's encoder gives zeros at padded positions only while nothing is capturing it."""

        def note(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if any(mask is not None for mask in (*args[2:3], kwargs.get("src_key_padding_mask"))):
                self.needs_python = "a graph of nn.TransformerEncoder gives other values at padded positions"

        with contextlib.ExitStack() as hooks:
            for module in self._reference.modules():
                if isinstance(module, torch.nn.TransformerEncoder) and module.use_nested_tensor:
                    hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            yield

    @cached_property
    def _rounding_error(self) -> float:
        """In training, dropout and the statistics of a small batch can magnify any rounding past the tolerance.

        Under the caller's own autocast, the original itself is only as exact as that precision.
        """
        dtype = "bf16" if torch.is_autocast_enabled("cpu") else self._context.options.dtype
        twin = isolated(self._model, live=self._live, weights=partial(rounded, dtype=dtype))
        with torch.random.fork_rng([]), torch.no_grad():
            torch.rand(1)
            return distance.error(self._run(twin, self._call.copied()).outputs, self._expected.outputs)

    def _run(self, runner: Runner, call: Call) -> _Outcome:
        with torch.random.fork_rng([]), buffers_restored(self._model) if self._live else contextlib.nullcontext():
            outputs = self._without_drawing(runner, call)
            return _Outcome(distance.comparable(outputs), self._gradient_norm(outputs, call), tensors_in(outputs))

    def _without_drawing(self, runner: Runner, call: Call) -> Any:
        """Python's and NumPy's generators are put back too, so that the program draws what it would have drawn."""
        generators: list[Any] = [(random.getstate, random.setstate)]
        if numpy := sys.modules.get("numpy.random"):
            generators.append((numpy.get_state, numpy.set_state))
        states = [get() for get, _ in generators]
        try:
            return call.on(runner)
        finally:
            for (get, put), state in zip(generators, states):
                if runner is self._reference and pickle.dumps(get()) != pickle.dumps(state):
                    self.needs_python = "it draws random numbers outside torch, which a graph would keep for ever"
                put(state)

    def _gradient_norm(self, outputs: Any, call: Call) -> float | None:
        """It runs the backward pass, which can fail on its own, but leaves `.grad` alone."""
        ends = [tensor for tensor in tensors_in(outputs) if tensor.grad_fn is not None]
        starts = [tensor for tensor in (*self._model.parameters(), *tensors_in(call)) if tensor.requires_grad]
        if not ends or not starts or _recomputes_reentrantly(ends):
            return None
        generator = torch.Generator().manual_seed(0)
        directions = [torch.randn(end.shape, generator=generator).to(end.dtype) for end in ends]
        gradients = torch.autograd.grad(ends, starts, directions, allow_unused=True)
        return math.hypot(*(float(gradient.norm()) for gradient in gradients if gradient is not None))


def _recomputes_reentrantly(ends: list[torch.Tensor]) -> bool:
    """The older form of activation checkpointing works only with `backward`, which would write to `.grad`."""
    seen, waiting = set(), [end.grad_fn for end in ends]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)
