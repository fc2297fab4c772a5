"""Changes a workload's model, and holds the trial to the gate."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import torch

from tuner._runtime.api import Workload
from tuner._runtime.backends.support.calls import Call, tensors_in
from tuner._runtime.base.agreement import GROSS_ERROR
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.tolerance import Tolerance, is_lossy, lowers_math_mode
from tuner._runtime.fast_path.guard import Guard
from tuner._runtime.fast_path.install import install
from tuner._runtime.fast_path.stand_in import ATTRIBUTE
from tuner._runtime.options import ModelOptions
from tuner._worker.gate.inference import AccuracyGate, OutputGate, by_kind
from tuner._worker.gate.training import TrainingGate
from tuner._worker.protocol import WorkloadSpec

# Enough batches to set int8's ranges; and as many again to judge it on.
_CALIBRATION_BATCHES = 8
BATCHES_AT_HAND = 2 * _CALIBRATION_BATCHES
_ACCURACY_TOLERANCE = 0.01


def admit(
    workload: Workload,
    spec: WorkloadSpec,
    batches: Sequence[tuple[Any, Any]],
    step: Callable[[Any], torch.Tensor],
) -> float | None:
    """The changed model's error. Raises `WrongAnswer` if it does not pass."""
    options, model, training = ModelOptions.from_environment(), workload.model, spec.target == "train"
    optimizer = workload.optimizer if training else None
    asked = spec.tolerance
    if workload.accuracy:
        asked = None if training else GROSS_ERROR
    tolerance = Tolerance(asked, is_lossy(os.environ))
    held_out, calls = Call.of(workload.inputs), [Call.of(inputs) for inputs, _ in batches]
    seen = [index for index, call in enumerate(calls) if not _same(call, held_out)]
    seen = seen[: _CALIBRATION_BATCHES if options.dtype == "int8" else 1]
    examples = [batches[index][0] for index in seen] or [workload.inputs]
    unseen = [held_out, *(call for index, call in enumerate(calls) if index not in seen)] if seen else []

    forward = partial(workload.call, model) if workload.call else model
    steps = outputs = score = None
    if spec.passed_with is None and (options != ModelOptions() or lowers_math_mode(os.environ)):
        with strict_math():
            if optimizer is not None:
                steps = TrainingGate(model, optimizer, step, batches)
            else:
                # With an accuracy function, the outputs need hold no tensor.
                with contextlib.suppress(*[TypeError] * bool(workload.accuracy)):
                    outputs = OutputGate(forward, unseen, list(map(Call.of, examples)))
            score = workload.accuracy and AccuracyGate(model, workload.accuracy)
    # With a call of its own, the batches are not the model's arguments, so its first call is the example.
    own = [] if workload.call else examples
    example = own[0] if own else None
    context = install(model, example, options, optimizer, own, tolerance)
    # Preparing must not fall into the measurement, and the gate must judge what will run. Our own models have one kind
    # of call, and need no second try.
    if options.changes_calls and not spec.is_own and not steps:
        for first, *_ in by_kind(calls):
            with torch.set_grad_enabled(training):
                _call_until_settled(model, first, forward)
    error = spec.passed_with
    if steps:
        # Training magnifies any rounding.
        rough = Tolerance(asked, is_lossy=True)
        error = steps.error(rough, "bf16" if lowers_math_mode(os.environ) else options.dtype, context.bypassed)
    if outputs:
        error = outputs.error(context.tolerance_in_effect)
    if score:
        error = score.error(Tolerance(_ACCURACY_TOLERANCE if spec.tolerance is None else spec.tolerance, is_lossy=True))
    if context.wrong_answer:
        raise WrongAnswer(context.wrong_answer)
    context.fast_seconds = context.all_seconds = 0.0
    return error


def _call_until_settled(model: torch.nn.Module, call: Call, forward: Callable[..., Any]) -> None:
    """After a refusal, the second try and the model's parts begin with the next call."""
    guard, turns = vars(model).get(ATTRIBUTE), None
    while isinstance(guard, Guard) and guard.turns != turns:
        turns = guard.turns
        call.copied().on(forward)


def _same(one: Call, other: Call) -> bool:
    ours, theirs = tensors_in(one), tensors_in(other)
    return len(ours) == len(theirs) and all(a.dtype == b.dtype and a.equal(b) for a, b in zip(ours, theirs))


def strict_math() -> Any:
    """oneDNN's math mode would lower the reference's precision too."""
    return torch.backends.mkldnn.flags(enabled=False) if lowers_math_mode(os.environ) else contextlib.nullcontext()
