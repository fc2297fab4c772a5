"""One graph of a model, from Dynamo: it is prepared for the backend, kept up with the weights, run and audited."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tuner._runtime.backends.interface import Frozen, Kept, Refusal
from tuner._runtime.backends.support import cache
from tuner._runtime.backends.support.calls import is_ordinary, memory_id
from tuner._runtime.backends.support.process import on_one_thread
from tuner._runtime.backends.support.sandbox import ReadOnly, copy_of, outside_inference_mode
from tuner._runtime.base.agreement import GROSS
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.fast_path import heap, outputs
from tuner._runtime.fast_path.audit import Audit
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.engine import Audited, Declined, Unprepared
from tuner._runtime.fast_path.extra_run import BEYOND_ROUNDING, Outcome, extra_run, rounded
from tuner._runtime.fast_path.int8 import code_of, judged_int8
from tuner._runtime.fast_path.program import Program, written_inputs
from tuner._runtime.fast_path.rehearsal import Rehearsal, rehearse
from tuner._runtime.fast_path.shortcuts import Shortcuts
from tuner._runtime.fast_path.small_inputs import Small, small_inputs
from tuner._runtime.fast_path.stages import Extremes, extremes_of
from tuner._runtime.fast_path.task import task_in
from tuner._runtime.fast_path.weights import Preparations, Watch


class _Answered(Audited):
    def __init__(self, graph: Graph, audit: Audit, answers: Sequence[Any]) -> None:
        self._graph, self._audit, self._answers = graph, audit, answers

    def finish(self, new_tensors: Sequence[Any], fast_seconds: float, original_seconds: float) -> None:
        """Only Dynamo knows where each of the graph's outputs goes, so each of the original's gets the nearest."""
        began, left, got, want = time.perf_counter(), list(self._answers), [], []
        for tensor in filter(is_ordinary, new_tensors):
            alike = [x for x in left if torch.is_tensor(x) and (x.shape, x.dtype) == (tensor.shape, tensor.dtype)]
            if alike:
                nearest = min(alike, key=functools.partial(outputs.rough_distance, tensor))
                left = [each for each in left if each is not nearest]
                got.append(nearest)
                want.append(tensor)
        # A model that only stores its results must be audited within its graph.
        self._graph.returns_results = bool(want)
        self._audit.accepts(got, want)
        self._audit.note_times(fast_seconds, original_seconds, original_seconds + time.perf_counter() - began)
        self._audit.count(fast_seconds)


@dataclass(frozen=True)
class _Prepared:
    program: Program
    shortcuts: Shortcuts
    watch: Watch
    audit: Audit
    is_random: bool
    # The places and names of the inputs whose range is audited, and of the sizes that vary.
    scanned: list[tuple[int, str]]
    sizes: list[tuple[int, str]]

    def run(self, inputs: Sequence[Any], extremes: Extremes) -> Sequence[Any]:
        return self.shortcuts.run(self.program, inputs, extremes)


class Graph:
    def __init__(self, module: fx.GraphModule, context: Context) -> None:
        self.module, self._context = module, context
        self._names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        self._scanning = on_one_thread if context.backend.own_runtime else contextlib.nullcontext
        self._prepared: _Prepared | None = None
        self._preparations, self._threads = Preparations(), 0
        self._auditing = threading.Lock()
        self.returns_results = True

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        prepared, began = self._prepared, time.perf_counter()
        if prepared is None or not self.is_ready(inputs):
            raise Unprepared
        extremes, sizes = self._scan(prepared, inputs)
        if not all(greatest < math.inf for _, greatest in extremes.values()):
            raise Declined
        if _shares_memory(inputs, prepared.program.written):
            raise Declined
        heap.note_shape(tuple(sizes))
        is_new = prepared.audit.is_new(extremes, sizes)
        if is_new and not prepared.audit.needs_all_rows and (rows := prepared.shortcuts.telling_rows(inputs)):
            with self._auditing, self._context.checking_once():
                self._audit(prepared, rows, is_first=True)
            prepared.audit.note_checked(extremes)
            is_new, began = False, time.perf_counter()
        if is_new or prepared.audit.is_due():
            # Against the model's own Python, an audit also finds what the capture has missed.
            if not is_new and self.returns_results and prepared.program.is_pure and not torch.is_grad_enabled():
                raise _Answered(self, prepared.audit, prepared.run(inputs, extremes))
            with self._auditing, self._context.auditing():
                answers = self._audit(prepared, inputs)
            if answers is not None:
                prepared.audit.count(0.0)
                return answers
            began = time.perf_counter()
        results = self._run(prepared, inputs, extremes)
        prepared.audit.count(time.perf_counter() - began)
        return results

    def is_ready(self, inputs: Sequence[Any]) -> bool:
        prepared = self._prepared
        return prepared is not None and not prepared.watch.changed([inputs[i] for i in prepared.program.frozen])

    def prepare(self, samples: Sequence[Sequence[Any]], weights: Collection[int], task: str | None) -> None:
        """`samples` are its inputs for the example and for calibration, and `weights` are the ids of the model's."""
        context, inputs = self._context, samples[0]
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        if not all(map(is_ordinary, tensors)):
            raise Refusal("its inputs or weights are not dense tensors on the CPU")
        if any(tensor.isnan().any() for tensor in tensors if id(tensor) not in weights):
            raise Declined
        self._prepared, self._threads = None, torch.get_num_threads()
        live = context.trains or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        asks_for_slopes = any(x.requires_grad and x.is_leaf and id(x) not in weights for x in tensors)
        if context.backend.compiles and asks_for_slopes and torch.is_grad_enabled():
            context.is_bypassed = True
            raise Declined("the program takes gradients by inputs, and compiled code has no second ones")
        places = [index for index, value in enumerate(inputs) if id(value) in weights]
        with outside_inference_mode():
            (example, checked), rehearsal = self._rehearse(inputs, [] if live else places)
            written = written_inputs(rehearsal)
            frozen = [] if live else [index for index in places if index not in written]
            watch = Watch([inputs[index] for index in frozen])
            state = self._state_of(watch, [inputs[index] for index in frozen], frozen)
            is_pure = not (rehearsal.is_random or rehearsal.writes_to_inputs or live)
            shortcuts = Shortcuts(rehearsal, inputs, checked[-1] if checked else inputs, context, live=live)
            plan = shortcuts.plan
            example = shortcuts.batches(example)[0] if plan.fixed else example

            def build(calibration: Sequence[Sequence[Any]], kept: Kept | None = None) -> Program:
                examples = [example, *calibration]
                return Program(rehearsal, examples, frozen, state, context, live=live, kept=kept, plan=plan)

            batches = [batch for sample in samples[1:] for batch in shortcuts.batches(sample)]
            task = task_in(task, rehearsal.outputs) if is_pure and context.tolerance.asked is None else None
            judged = judged_int8(context, self.module, [inputs[i] for i in places], task, batches, build)
            program = judged or build(batches)
        if _shares_memory(inputs, program.written):
            raise Refusal("it writes to memory that several of its inputs or weights share")
        others = [(index, name) for index, name in enumerate(self._names) if index not in {*places, *program.written}]
        prepared = _Prepared(
            program,
            shortcuts,
            watch,
            Audit(
                GROSS if judged else context.tolerance,
                is_scheduled=context.schedules_audits,
                task=task if judged else None,
                on_first=context.note_first_audit,
            ),
            rehearsal.is_random,
            scanned=[(index, name) for index, name in others if _has_range(inputs[index])],
            sizes=[(index, name) for index, name in others if isinstance(inputs[index], int)],
        )
        known = Outcome(list(rehearsal.outputs), 0, math.inf) if program.is_pure and not live else None
        for values, want in zip(reversed(checked), (known, None)):
            with contextlib.suppress(Declined):
                self._audit(prepared, values, want, is_first=True)
        # More rows of the same kind need no check of their own.
        prepared.audit.note_checked({name: (0, inputs[index]) for index, name in prepared.sizes})
        self._preparations.end()
        heap.trim()
        self._prepared = prepared

    def after_fork(self) -> None:
        """Compiled code holds its thread count."""
        backend, self._auditing = self._context.backend, threading.Lock()
        if backend.own_runtime or (backend.compiles and self._threads != torch.get_num_threads()):
            self._prepared, self._preparations = None, Preparations()

    def _state_of(self, watch: Watch, weights: Sequence[torch.Tensor], places: list[int]) -> Frozen:
        forms = [repr((each.dtype, each.shape, each.stride())) for each in weights]
        key = cache.key(repr((code_of(self.module), places, forms, watch.checksums)))
        self._preparations.begin(key)
        return Frozen(key, watch.is_current)

    def _rehearse(self, inputs: Sequence[Any], weights: list[int]) -> tuple[Small, Rehearsal]:
        """The rehearsal is on the last of the inputs to check on. A lower precision is judged on all rows."""
        needs_all_rows = self._context.tolerance.is_lossy and not self._context.int8_folder
        if not needs_all_rows and (small := small_inputs(self.module, inputs)):
            # The graph may hold only for other sizes.
            with contextlib.suppress(RuntimeError, IndexError):
                return small, self._rehearsal_on(small.checked[-1], weights)
        return Small(inputs, [inputs]), self._rehearsal_on(inputs, weights)

    def _rehearsal_on(self, inputs: Sequence[Any], weights: list[int]) -> Rehearsal:
        """The weights are copied only if the graph turns out to write to one."""
        borrowed = {index: inputs[index].detach() for index in weights}
        given = [borrowed[index] if index in borrowed else _writable(value) for index, value in enumerate(inputs)]
        try:
            return rehearse(self.module, given, list(borrowed.values()))
        except ReadOnly:
            return self._rehearsal_on(inputs, [])

    def _scan(self, prepared: _Prepared, inputs: Sequence[Any]) -> tuple[Extremes, list[int]]:
        with self._scanning():
            extremes = {name: extremes_of(inputs[index]) for index, name in prepared.scanned}
        extremes.update({name: (0, inputs[index]) for index, name in prepared.sizes})
        return extremes, [inputs[index] for index, _ in prepared.sizes]

    def _run(self, prepared: _Prepared, inputs: Sequence[Any], extremes: Extremes) -> Sequence[Any]:
        """If it fails, what it wrote is put back, so that the original can raise in the program's own code."""
        written = [inputs[index] for index in prepared.program.written]
        saved = [(each, each.detach().clone()) for each in written]
        try:
            return prepared.run(inputs, extremes)
        except Exception:
            for tensor, value in saved:
                tensor.detach().copy_(value)
            raise

    def _audit(
        self, prepared: _Prepared, inputs: Sequence[Any], want: Outcome | None = None, *, is_first: bool = False
    ) -> Sequence[Any] | None:
        """The call's outputs, if the audit's own can stand for them."""
        program, audit, began = prepared.program, prepared.audit, time.perf_counter()
        extremes, sizes = self._scan(prepared, inputs)
        is_plain = program.is_pure and not torch.is_grad_enabled()

        def run(function: Any, values: Sequence[Any] = inputs) -> Outcome:
            with contextlib.nullcontext() if is_plain else outside_inference_mode():
                return extra_run(function, values, program.written, is_random=prepared.is_random)

        prepared.shortcuts.look_ahead(inputs)
        got = run(lambda *values: prepared.run(values, extremes))
        want = want or run(self.module.forward)
        try:
            is_accepted = audit.accepts(got.answers, want.answers)
        except WrongAnswer:
            if not (want.gradient_norm or torch.is_autocast_enabled("cpu")):
                raise
            dtype = "bf16" if torch.is_autocast_enabled("cpu") else self._context.options.dtype
            noisy = [rounded(x, dtype) if isinstance(x, torch.nn.Parameter) else x for x in inputs]
            if not (is_accepted := self._is_noise(got, want, run(self.module.forward, noisy))):
                raise
        got.require_gradients_of(want)
        audit.note_checked(extremes)
        audit.note_sizes(sizes)
        if not is_first:
            audit.note_times(got.seconds, want.seconds, time.perf_counter() - began - is_plain * got.seconds)
        if not is_accepted:
            raise Declined
        return got.answers if is_plain else None

    def _is_noise(self, got: Outcome, want: Outcome, with_rounded_weights: Outcome) -> bool:
        """In training, the statistics of a small batch can magnify any rounding past the tolerance.

        Under the caller's own autocast, the original itself is only as exact as that precision.
        """
        tolerance = self._context.tolerance
        noise = outputs.worst_error(with_rounded_weights.answers, want.answers, tolerance)
        error = outputs.worst_error(got.answers, want.answers, tolerance)
        return error <= BEYOND_ROUNDING * noise and error < math.inf


def _writable(value: Any) -> Any:
    """Autograd allows no write to a leaf."""
    copy = copy_of(value)
    return copy.clone() if isinstance(value, torch.Tensor) and copy.requires_grad and not value.is_leaf else copy


def _shares_memory(inputs: Sequence[Any], written: Sequence[int]) -> bool:
    """The stages are ordered as if each input had memory of its own."""
    if not written:
        return False
    memories = [memory_id(each) if isinstance(each, torch.Tensor) else None for each in inputs]
    counts = Counter(memories)
    return any(counts[memories[index]] > 1 for index in written)


def _has_range(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_complex() and value.dtype is not torch.bool
