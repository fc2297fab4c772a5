"""Judges generation on the logits along the reference's tokens, since texts that part ways cannot be compared."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from torch.nn import Module

from tuner._runtime.backends.support.calls import Call, tensors_in
from tuner._runtime.base import judge
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.tolerance import Tolerance
from tuner._runtime.fast_path.outputs import comparable, holds_fractions, real, worst_error

_Listener = Callable[[torch.Tensor], None]


class LogitsTap:
    """Shows the next token's logits after each call of the model. A hook would become part of the model's graph."""

    def __init__(self, model: Module) -> None:
        self._listener: _Listener | None = None
        cls: Any = type(model)
        own = None if cls.__call__ is Module.__call__ else cls.__call__

        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            outputs = (own or Module.__call__)(module, *args, **kwargs)
            if module is model and self._listener:
                logits = outputs.logits if hasattr(outputs, "logits") else tensors_in(outputs)[0]
                self._listener(logits[:, -1] if logits.dim() == 3 else logits)
            return outputs

        cls.__call__ = call

    @contextlib.contextmanager
    def listening(self, listener: _Listener) -> Iterator[None]:
        self._listener = listener
        try:
            yield
        finally:
            self._listener = None


class GenerationGate:
    """Create it before the model is changed."""

    def __init__(self, tap: LogitsTap, generate: Callable[..., Any], calls: Sequence[Call]) -> None:
        self._tap, self._generate = tap, generate
        self._expected: list[tuple[Call, list[torch.Tensor], list[Any]]] = []
        for call in calls:
            logits: list[torch.Tensor] = []
            outputs = self._run(call, lambda step, logits=logits: logits.append(step.clone()))  # type: ignore[misc]
            self._expected.append((call, logits, outputs))

    def judge(self, tolerance: Callable[[], Tolerance]) -> tuple[float, bool]:
        """The worst prompt's error, and whether the model, left to itself, writes the same for all.

        The tolerance is known only once the model has been prepared, which its first call does.
        """
        worst = max(self._error(call, logits) for call, logits, _ in self._expected)
        judge.require_within(worst, tolerance(), "its logits, along the original's tokens,")
        return worst, all(_same(self._run(call, lambda step: None), outputs) for call, _, outputs in self._expected)

    def _error(self, call: Call, expected: list[torch.Tensor]) -> float:
        """Each step's logits are replaced by the reference's, so the model gets its tokens but keeps its own cache."""
        errors: list[float] = []

        def compare_and_replace(logits: torch.Tensor) -> None:
            if len(errors) >= len(expected) or logits.shape != expected[len(errors)].shape:
                raise WrongAnswer("given fp32's logits, it did not generate as fp32 does")
            want = expected[len(errors)]
            errors.append(judge.whole_error(_centred(real(logits)), _centred(real(want))))
            logits.copy_(want)

        self._run(call, compare_and_replace)
        return math.hypot(*errors) / math.sqrt(len(errors)) if 0 < len(errors) == len(expected) else math.inf

    def _run(self, call: Call, listener: _Listener) -> list[Any]:
        torch.manual_seed(0)
        with self._tap.listening(listener):
            return comparable(call.copied().on(self._generate))


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """Only their differences choose a token. GPT-2's all lie near -100, which would hide any error."""
    kept: torch.Tensor = ~judge.masked(logits)
    return logits - logits.where(kept, 0).sum(-1, keepdim=True) / kept.sum(-1, keepdim=True)


def _same(got: list[Any], want: list[Any]) -> bool:
    """Scores may come with the tokens, and are not the text."""
    texts = [[leaf for leaf in own if not holds_fractions(leaf)] for own in (got, want)]
    return worst_error(texts[0], texts[1], Tolerance(0, is_lossy=False)) == 0
