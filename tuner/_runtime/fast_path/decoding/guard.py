"""Gives a stock transformers model's steps to OpenVINO, audits them, and leaves all other calls as they are."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.backends.support.layers import REDUCED
from tuner._runtime.backends.support.process import PREPARING, on_one_thread, undisturbed
from tuner._runtime.base.agreement import GROSS, WORDS
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.fast_path.audit import Audit, Slower
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.decoding import stock
from tuner._runtime.fast_path.decoding.models import Models
from tuner._runtime.fast_path.decoding.runtime import Runtime
from tuner._runtime.fast_path.decoding.step import (
    CACHE_NAMES,
    ENCODED,
    MASK,
    Form,
    Results,
    Step,
    fill,
    halves_of,
    in_torch,
    taken_apart,
    with_mask,
)
from tuner._runtime.fast_path.decoding.words import Word, texts_after
from tuner._runtime.fast_path.graph import Declined
from tuner._runtime.fast_path.graph_guard import GraphGuard, attempt, obstacle_in_modes
from tuner._runtime.fast_path.stages import Extremes, extremes_of
from tuner._runtime.fast_path.stand_in import ATTRIBUTE, StandIn
from tuner._runtime.fast_path.weights import MOST_PREPARATIONS

# Each holds a copy of the weights.
_MOST_FORMS = 3
_POSITIONS = ("max_target_positions", "max_position_embeddings")


class _Auditing(threading.local):
    """Meanwhile a model's encoder must not take its own fast path."""

    is_on = False


_AUDITING = _Auditing()


@dataclass(frozen=True)
class _Prepared:
    runtime: Runtime
    audit: Audit
    # The class of the model's outputs, and the names of their fields.
    output_class: Any
    fields: list[str]
    # For the inputs of integers, by name: the greatest that torch takes.
    greatest: dict[str, float]
    longest: float


class DecodingGuard(StandIn):
    def __init__(self, model: Any, context: Context, calibration: Sequence[Call] = ()) -> None:
        """int8 is judged on the texts that follow from the calls in `calibration`."""
        # It takes the calls that are no part of generation, such as those that score a text.
        self._others = GraphGuard(model, context, model) if model.dtype is torch.float32 else None
        super().__init__(model, context)
        self._is_encoder, self._calibration = not model.can_generate(), calibration
        self._stock: stock.Stock | None = None
        self._places: stock.Places = {}
        self._forms: dict[Form, _Prepared | None] = {}
        self._preparations, self._is_off, self._dtype = 0, False, model.dtype
        if not self._is_encoder and model.config.is_encoder_decoder:
            encoder = model.get_encoder()
            if stock.is_of_generate(encoder) and not vars(encoder).get(ATTRIBUTE):
                DecodingGuard(encoder, context)

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _AUDITING.is_on or self._must_step_aside():
            return self._original(args, kwargs)
        if (step := self._as_a_step(args, kwargs)) is None:
            is_other = self._others is not None and not stock.is_in_generate()
            return self._others.serve(args, kwargs) if self._others and is_other else self._original(args, kwargs)
        outputs, problem = attempt(lambda: self._by_runtime(step))
        if problem is None:
            return outputs
        # If this raises too, the call was at fault and not the backend.
        outputs = self._original(args, kwargs)
        if not isinstance(problem, Declined):
            self._leave(problem)
        return outputs

    def prepare(self, call: Call) -> None:
        """Makes ready for this call, without making it. What stands in the way is left for the call itself."""
        if (step := self._as_a_step(*call)) is None:
            if self._others and not stock.is_in_generate():
                self._others.prepare(call)
        elif not self._must_step_aside():
            attempt(lambda: self._prepared_for(taken_apart(step)))

    def _as_a_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The call's arguments by name, if it is of the kind that `generate` makes."""
        has_cache, first = any(kwargs.get(name) is not None for name in CACHE_NAMES), self._host().main_input_name
        if has_cache == self._is_encoder or kwargs.get("return_dict") is False:
            return None
        if len(args) == 1 and first not in kwargs:
            return {first: args[0], **kwargs}
        return None if args else kwargs

    def _leave(self, problem: Exception) -> None:
        # Any other refusal is about one call, or one form of call.
        if isinstance(problem, Slower) or not isinstance(problem, Refusal):
            self._is_off, self._forms = True, {}
        self._report(problem)

    def _by_runtime(self, kwargs: dict[str, Any]) -> Any:
        began, own = time.perf_counter() - self._context.setup_seconds, taken_apart(kwargs)
        prepared, step = self._prepared_for(own), with_mask(own)
        results = self._results(prepared, own, step)
        with on_one_thread():
            outputs = self._outputs(prepared, step, results, kwargs)
        prepared.audit.count(max(0.0, time.perf_counter() - self._context.setup_seconds - began))
        self._context.note_use(prepared.runtime)
        return outputs

    def _results(self, prepared: _Prepared, own: Step, step: Step, want: Results | None = None) -> Results:
        """`own` is the step as the program made it. `want` is torch's answer, where that is known already."""
        text, audit = prepared.runtime.text, prepared.audit
        with on_one_thread():
            extremes = self._checked_extremes(prepared, step)
            is_new = audit.is_new(extremes, ())
            is_audited = want is not None or is_new or audit.is_due()
            text.load(step)
            if is_audited and own.past and self._dtype is not torch.float32:
                own = own._replace(past=text.past(), across=text.across)
        began = time.perf_counter()
        results = text.run(step)
        seconds = time.perf_counter() - began
        with on_one_thread():
            if not math.isfinite(results.output.sum()):
                raise Declined
        if is_audited:
            with self._context.checking_once() if is_new else self._context.setting_up():
                self._audit(audit, own, results, want, seconds)
            audit.note_checked(extremes)
        return results

    def _audit(self, audit: Audit, step: Step, got: Results, want: Results | None, fast_seconds: float) -> None:
        began = time.perf_counter()
        expected = want or self._in_fp32(step)[1]
        seconds = time.perf_counter() - began
        ours, theirs = ([each.output] for each in (got, expected))
        if got.added is not None and expected.added is not None and not self._context.tolerance.is_lossy:
            # Among so many logits one always lies near zero, where rounding looms large and means nothing.
            away = expected.output.abs().median().copysign(expected.output)
            ours, theirs = [got.output + away], [expected.output + away]
            ours += [got.added, *([] if step.across else got.across)]
            theirs += [expected.added, *([] if step.across else expected.across)]
        if not audit.accepts(ours, theirs):
            raise Declined
        if want is None:
            audit.note_times(fast_seconds, seconds, time.perf_counter() - began)

    def _in_fp32(self, step: Step) -> tuple[Any, Results, list[Tensor]]:
        """A higher precision is judged against fp32, and not against the model's own."""
        _AUDITING.is_on = True
        try:
            with contextlib.nullcontext() if self._dtype is torch.float32 else _Widened():
                return in_torch(self._host(), step)
        finally:
            _AUDITING.is_on = False

    def _checked_extremes(self, prepared: _Prepared, step: Step) -> Extremes:
        """What the audit ranges over. torch must have the calls that it would refuse, and those that are not finite."""
        if max(step.sizes["all"], step.sizes["rows"]) > prepared.longest:
            raise Declined
        if step.sizes.get("source", 0) > prepared.runtime.longest:
            raise Declined
        if any(each.dtype is not self._dtype for each in (*step.past, *step.across)):
            raise Declined
        extremes: Extremes = {name: (0, size) for name, size in step.sizes.items()}
        for name, tensor in step.tensors.items():
            # Once the cache has what follows from them, the encoder's outputs are not read.
            if name == ENCODED and step.across:
                continue
            least, greatest = extremes_of(tensor)
            if tensor.is_floating_point():
                extremes[name] = least, greatest
            if not (least >= 0 or tensor.is_floating_point()) or not greatest <= prepared.greatest[name]:
                raise Declined
            if name.endswith(MASK):
                extremes[name] = 0, 1 - least
        return extremes

    def _outputs(self, prepared: _Prepared, step: Step, results: Results, kwargs: dict[str, Any]) -> Any:
        """As the model gives them, with the program's cache grown."""
        # Logits of 16 bits tie so often that the text would be neither fp32's nor the model's own.
        stays_wide = self._dtype is torch.float32 or (not self._is_encoder and stock.is_in_generate())
        fields = {prepared.fields[0]: results.output if stays_wide else results.output.to(self._dtype)}
        if results.added is not None and (name := step.form.cache_name):
            past, across = prepared.runtime.text.hand_over(step, results.added, self._dtype)
            own, of_encoder = halves_of(kwargs[name], is_paired=ENCODED in kwargs)
            fill(own, past)
            if across and not step.across:
                fill(of_encoder, across)
                kwargs[name].is_updated.update(dict.fromkeys(range(len(across) // 2), True))
            fields |= {field: kwargs[name] if field == name else step.tensors[ENCODED] for field in prepared.fields[1:]}
        return prepared.output_class(**fields)

    def _prepared_for(self, step: Step) -> _Prepared:
        model, context = self._host(), self._context
        if self._is_off:
            raise Declined
        if reason := obstacle_in_modes(context) or ("it is in training mode" * model.training):
            raise Refusal(reason)
        if self._stock is not None and self._stock.changed(model):
            self._stock, self._forms = None, {}
        form = with_mask(step).form
        if form not in self._forms:
            # While one thread prepares, the others go on with the original.
            if not PREPARING.acquire(blocking=False):
                raise Declined
            began = time.monotonic()
            try:
                with context.setting_up(), undisturbed():
                    self._add_form(model, step, form)
            finally:
                context.prepare_seconds += time.monotonic() - began
                PREPARING.release()
        if (prepared := self._forms.get(form)) is None:
            raise Declined
        return prepared

    def _add_form(self, model: Any, step: Step, form: Form) -> None:
        if len(self._forms) >= _MOST_FORMS:
            raise Refusal(f"its calls have more than {_MOST_FORMS} forms")
        if self._preparations >= MOST_PREPARATIONS:
            raise Refusal("its weights or its modules keep changing")
        try:
            self._forms[form] = self._prepare(model, step)
        except (Refusal, WrongAnswer) as problem:
            self._forms[form], self._preparations = None, self._preparations + 1
            self._leave(problem)

    def _prepare(self, model: Any, own: Step) -> _Prepared:
        context, options, step = self._context, self._context.options, with_mask(own)
        self._stock, self._dtype = self._stock or stock.Stock(model, self._places), model.dtype
        if self._dtype is not torch.float32 and not (self._dtype in REDUCED.values() and options.names_dtype):
            raise Refusal(f"it computes in {str(self._dtype).removeprefix('torch.')}, and no other dtype was named")
        with stock.libraries_only(self._places):
            outputs, want, _ = self._in_fp32(own)
        fields = list(outputs) if isinstance(outputs, dict) else []
        if not fields or not set(fields[1:]) <= {own.form.cache_name, "encoder_last_hidden_state"}:
            raise Refusal("it is asked for more than its logits and its cache")
        positions = next(filter(None, (getattr(model.config, each, None) for each in _POSITIONS)), math.inf)
        models = Models(model, step.form, context)
        context.prepared.append(repr((models.key, options.dtype)))
        judged = models.judged(lambda: self._texts(step.form, positions))
        runtime = judged or models.converted()
        context.note_dtype(self._dtype)
        self._preparations += 1
        self._stock = stock.Stock(model, self._places)
        greatest = {name: _greatest(model, name, positions) for name in step.tensors}
        tolerance, task = (GROSS, WORDS) if judged else (context.tolerance, None)
        audit = Audit(tolerance, is_scheduled=context.schedules_audits, task=task)
        prepared = _Prepared(runtime, audit, type(outputs), fields, greatest, min(positions, runtime.longest))
        with contextlib.suppress(Declined):
            self._results(prepared, own, step, want)
        return prepared

    def _texts(self, form: Form, longest: float) -> list[list[Word]]:
        steps = []
        for arguments in filter(None, (self._as_a_step(*call) for call in self._calibration)):
            with contextlib.suppress(Refusal):
                steps.append(with_mask(taken_apart(arguments)))
        ends = self._host().generation_config.eos_token_id
        return texts_after([step for step in steps if step.form == form], self._in_fp32, ends, longest)


def _greatest(model: Any, name: str, positions: float) -> float:
    if name.endswith("input_ids"):
        decoder = model.get_decoder() if name.startswith("decoder") else model
        return len(decoder.get_input_embeddings().weight) - 1
    if "position" in name:
        return positions - 1
    return 1 if name.endswith(MASK) else torch.finfo(torch.float32).max


class _Widened(torch.overrides.TorchFunctionMode):
    """Has this thread compute in fp32 wherever it would in 16 bits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Reading a property, such as a shape, needs no copy.
        if func.__name__ != "__get__":
            args, kwargs = pytree.tree_map(_wide, (args, kwargs))
        return _wide(func(*args, **(kwargs or {})))


def _wide(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in REDUCED.values():
        return torch.float32
    return value.float() if isinstance(value, Tensor) and value.dtype in REDUCED.values() else value
