"""The engine that gives a stock transformers model's steps to OpenVINO."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import Call
from tuner._runtime.backends.support.layers import REDUCED
from tuner._runtime.backends.support.process import on_one_thread, undisturbed
from tuner._runtime.base.agreement import GROSS, WORDS
from tuner._runtime.fast_path.audit import Audit
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.decoding import stock
from tuner._runtime.fast_path.decoding.loop import ClosedLoop, Reordering, closed_loop_in, generating_frame
from tuner._runtime.fast_path.decoding.models import Models
from tuner._runtime.fast_path.decoding.runtime import Runtime, Text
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
from tuner._runtime.fast_path.engine import Declined, Engine, Unprepared
from tuner._runtime.fast_path.stages import Extremes, extremes_of
from tuner._runtime.fast_path.weights import Preparations

# Each holds a copy of the weights.
_MOST_FORMS = 3
# As in torch, each step's cache is a new copy, where the program can get it. For a long text that would cost as much as
# the step, so within `generate` it then grows in place.
_LONG_TEXT = 512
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


class _Work(NamedTuple):
    # The call's arguments by name, the step as the program made it, and the same with a mask.
    kwargs: dict[str, Any]
    own: Step
    step: Step
    is_in_generate: bool
    loop: ClosedLoop | None
    reordering: Reordering | None


class DecodingEngine(Engine[_Work]):
    def __init__(self, model: Any, context: Context, calibration: Sequence[Call] = ()) -> None:
        """int8 is judged on the texts that follow from the calls in `calibration`."""
        self._host: Any = weakref.ref(model)
        self._context, self._is_encoder, self._calibration = context, not model.can_generate(), calibration
        self._stock: stock.Stock | None = None
        self._places: stock.Places = {}
        self._forms: dict[Hashable, _Prepared] = {}
        self._preparations, self._dtype = Preparations(), model.dtype

    def take(self, call: Call) -> _Work | None:
        if _AUDITING.is_on:
            raise Declined
        frame = generating_frame()
        loop = closed_loop_in(frame, self._host())
        reordering = loop.take_reordering() if loop else None
        if (kwargs := self._as_a_step(*call)) is None:
            if frame:
                raise Declined
            return None
        own = taken_apart(kwargs)
        if reason := self._context.obstacle_in_modes():
            raise Declined(reason)
        if self._host().training:
            raise Declined("it is in training mode")
        return _Work(kwargs, own, with_mask(own), frame is not None, loop, reordering)

    def form_of(self, work: _Work) -> Hashable:
        return work.step.form

    def prepare(self, work: _Work) -> None:
        if self._prepared_for(work):
            return
        if len(self._forms) >= _MOST_FORMS:
            raise Declined(f"its calls have more than {_MOST_FORMS} forms")
        with undisturbed():
            self._forms[work.step.form] = self._prepare(self._host(), work)

    def run(self, work: _Work) -> Any:
        began = time.perf_counter() - self._context.setup_seconds
        if (prepared := self._prepared_for(work)) is None:
            raise Unprepared
        with prepared.runtime.text_for(work.step, work.reordering) as text:
            results = self._results(prepared, text, work)
            with on_one_thread():
                outputs = self._outputs(prepared, text, work, results)
        prepared.audit.count(max(0.0, time.perf_counter() - self._context.setup_seconds - began))
        self._context.note_use(prepared.runtime)
        return outputs

    def drop(self, form: Hashable) -> None:
        self._forms.pop(form, None)

    def after_fork(self) -> None:
        self._forms, self._preparations = {}, Preparations()

    def _as_a_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The call's arguments by name, if it is of the kind that `generate` makes."""
        has_cache, first = any(kwargs.get(name) is not None for name in CACHE_NAMES), self._host().main_input_name
        if has_cache == self._is_encoder or kwargs.get("return_dict") is False:
            return None
        if len(args) == 1 and first not in kwargs:
            return {first: args[0], **kwargs}
        return None if args else kwargs

    def _results(self, prepared: _Prepared, text: Text, work: _Work, want: Results | None = None) -> Results:
        """`want` is torch's answer, where that is known already."""
        audit, own, step = prepared.audit, work.own, work.step
        with on_one_thread():
            extremes = self._checked_extremes(prepared, step)
            is_new = audit.is_new(extremes, ())
            is_audited = want is not None or is_new or audit.is_due()
            text.load(step, work.reordering)
            if is_audited and own.past and self._dtype is not torch.float32:
                own = own._replace(past=text.past(), across=text.across)
        began = time.perf_counter()
        results = text.run(step)
        seconds = time.perf_counter() - began
        with on_one_thread():
            if not math.isfinite(results.output.sum()):
                raise Declined
        if is_audited:
            with self._context.checking_once() if is_new else self._context.auditing():
                audit.compare(lambda: self._compared(own, results, want), None if want else seconds)
            audit.note_checked(extremes)
        return results

    def _compared(self, step: Step, got: Results, want: Results | None) -> tuple[list[Tensor], list[Tensor]]:
        expected = want or self._in_fp32(step)[1]
        ours, theirs = ([each.output] for each in (got, expected))
        if got.added is not None and expected.added is not None and not self._context.tolerance.is_lossy:
            # Among so many logits one always lies near zero, where rounding looms large and means nothing.
            away = expected.output.abs().median().copysign(expected.output)
            ours, theirs = [got.output + away], [expected.output + away]
            ours += [got.added, *([] if step.across else got.across)]
            theirs += [expected.added, *([] if step.across else expected.across)]
        return ours, theirs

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

    def _outputs(self, prepared: _Prepared, text: Text, work: _Work, results: Results) -> Any:
        """As the model gives them, with the program's cache grown."""
        kwargs, step, loop = work.kwargs, work.step, work.loop
        # Logits of 16 bits tie so often that the text would be neither fp32's nor the model's own.
        stays_wide = self._dtype is torch.float32 or (not self._is_encoder and work.is_in_generate)
        fields = {prepared.fields[0]: results.output if stays_wide else results.output.to(self._dtype)}
        if results.added is not None and (name := step.form.cache_name):
            is_long = work.is_in_generate and step.sizes["all"] > _LONG_TEXT
            grows_in_place = is_long or bool(loop and not loop.returns_cache)
            past, across = text.hand_over(step, results.added, self._dtype, grows_in_place=grows_in_place)
            own, of_encoder = halves_of(kwargs[name], is_paired=ENCODED in kwargs)
            fill(own, past)
            if across and not step.across:
                fill(of_encoder, across)
                kwargs[name].is_updated.update(dict.fromkeys(range(len(across) // 2), True))
            if loop:
                loop.hear_of_reordering(kwargs[name], step, list(past))
            fields |= {field: kwargs[name] if field == name else step.tensors[ENCODED] for field in prepared.fields[1:]}
        return prepared.output_class(**fields)

    def _prepared_for(self, work: _Work) -> _Prepared | None:
        loop, found = work.loop, self._stock
        if found is not None and not (loop and loop.checked is found):
            if found.changed(self._host()):
                self._stock, self._forms = None, {}
            elif loop:
                loop.checked = found
        return self._forms.get(work.step.form)

    def _prepare(self, model: Any, work: _Work) -> _Prepared:
        context, options, own, step = self._context, self._context.options, work.own, work.step
        self._stock, self._dtype = self._stock or stock.Stock(model, self._places), model.dtype
        if self._dtype is not torch.float32 and not (self._dtype in REDUCED.values() and options.names_dtype):
            raise Refusal(f"it computes in {str(self._dtype).removeprefix('torch.')}, and no other dtype was named")
        with stock.libraries_only(self._places):
            outputs, want, _ = self._in_fp32(own)
        fields = list(outputs) if isinstance(outputs, dict) else []
        if not fields or not set(fields[1:]) <= {own.form.cache_name, "encoder_last_hidden_state"}:
            raise Refusal("it is asked for more than its logits and its cache")
        positions = next(filter(None, (getattr(model.config, each, None) for each in _POSITIONS)), math.inf)
        self._stock = before = stock.Stock(model, self._places)
        models = Models(model, step.form, context, before.has_its_weights)
        self._preparations.begin(models.key)
        context.prepared.add(models.key)
        judged = models.judged(lambda: self._texts(step.form, positions))
        runtime = judged or models.converted()
        context.note_dtype(self._dtype)
        self._preparations.end()
        greatest = {name: _greatest(model, name, positions) for name in step.tensors}
        tolerance, task = (GROSS, WORDS) if judged else (context.tolerance, None)
        audit = Audit(tolerance, is_scheduled=context.schedules_audits, task=task)
        prepared = _Prepared(runtime, audit, type(outputs), fields, greatest, min(positions, runtime.longest))
        with contextlib.suppress(Declined), runtime.text_for(step) as text:
            self._results(prepared, text, work, want)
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
