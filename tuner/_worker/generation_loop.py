"""Steps a workload that generates text. One step is one call of `generate`, and its tokens are what is counted."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tuner._core.failures import Cause
from tuner._runtime.api import Workload
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.tolerance import Tolerance, is_lossy
from tuner._runtime.hook.events import Events
from tuner._runtime.hook.models import ModelSettings
from tuner._runtime.options import ModelOptions
from tuner._worker.contexts import CONTEXTS
from tuner._worker.facts import Generated, WorkFacts
from tuner._worker.gate.admission import strict_math
from tuner._worker.gate.generation import GenerationGate, LogitsTap
from tuner._worker.loop import Loop
from tuner._worker.protocol import WorkloadSpec

# A profile of a whole generation would hold hundreds of thousands of operators.
_PROFILED_TOKENS = 3
# The median is of the latest, which leaves the warm-up out.
_FIRST_TOKENS = 200
_WARM_STEPS = 2


class _SeenEnough(Exception):
    pass


class GenerationLoop(Loop):
    def __init__(self, workload: Workload, spec: WorkloadSpec) -> None:
        assert spec.generation is not None
        tokens, self._same_text = spec.generation.new_tokens, spec.generation.same_text

        def greedy(model: Any, *args: Any, **kwargs: Any) -> Any:
            options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "num_beams": 1}
            return model.generate(*args, **options | kwargs)

        self._tap, self._steps = LogitsTap(workload.model), 0
        self._first_tokens: deque[float] = deque(maxlen=_FIRST_TOKENS)
        super().__init__(replace(workload, call=workload.call or greedy, unit=workload.unit or "token"), spec)

    def _facts(self) -> WorkFacts:
        first_token = statistics.median(self._first_tokens) if self._first_tokens else None
        return replace(super()._facts(), generation=Generated(first_token, self._same_text is not False))

    def _admit(self, spec: WorkloadSpec, batches: Sequence[tuple[Any, Any]]) -> float | None:
        options, calls = ModelOptions.from_environment(), [Call.of(inputs) for inputs, _ in batches]
        tolerance = Tolerance(spec.tolerance, is_lossy(os.environ))
        with torch.no_grad():
            with strict_math():
                gate = GenerationGate(self._tap, self._forward, calls) if spec.passed_with is None else None
            Events([ModelSettings(options, tolerance)], self._reporter.fail)
            if gate:
                error, self._same_text = gate.judge(lambda: CONTEXTS[-1].tolerance_in_effect)
            for call in () if gate else calls:
                # Preparing for a kind of call must not fall into the measurement.
                self._generate(call, _PROFILED_TOKENS)
        for context in CONTEXTS:
            if context.wrong_answer:
                raise WrongAnswer(context.wrong_answer)
            context.fast_seconds = context.all_seconds = 0.0
        return error if gate else spec.passed_with

    def _step(self, batch: tuple[Any, Any]) -> int:
        began, is_observed = time.monotonic(), self._reporter.is_profiling
        made = self._generate(Call.of(batch[0]), _PROFILED_TOKENS if is_observed else None)
        if not made:
            self._fail(Cause.INPUT, "its call never called the model itself, so no token could be seen")
        self._steps += 1
        if self._steps > _WARM_STEPS and not is_observed:
            self._first_tokens.append(made[0][0] - began)
        count = None if is_observed else self._workload.count
        return count(batch[0], self._latest) if count else sum(rows for _, rows in made)

    def _generate(self, call: Call, most: int | None) -> list[tuple[float, int]]:
        """When each token's logits were there, and for how many sequences."""
        made = []

        def note(logits: torch.Tensor) -> None:
            made.append((time.monotonic(), len(logits)))
            if len(made) == most:
                raise _SeenEnough

        with contextlib.suppress(_SeenEnough), self._tap.listening(note):
            self._latest = call.on(self._forward)
        return made
