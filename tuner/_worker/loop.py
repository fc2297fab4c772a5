"""Steps a workload for ever: forward for inference; forward, backward and update for training."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NoReturn

import torch
from torch.utils import _pytree as pytree

from tuner._core.failures import Cause
from tuner._runtime.api import Workload
from tuner._runtime.backends.support.calls import Call, samples_in, tensors_in
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.tolerance import lowers_math_mode
from tuner._runtime.options import ModelOptions
from tuner._worker import evidence
from tuner._worker.facts import Answers, WorkFacts
from tuner._worker.gate import first_answer
from tuner._worker.gate.admission import BATCHES_AT_HAND, admit
from tuner._worker.observe import Observation
from tuner._worker.protocol import CALL, CHANNEL, Brief, Fork, GaveUp, Prove, Report, WorkloadSpec
from tuner._worker.reporter import Reporter, Step
from tuner._worker.survey import survey


class Loop:
    has_optimizer, first_call_at = False, 0.0

    def __init__(self, workload: Workload, spec: WorkloadSpec) -> None:
        self._workload, self._model, self._spec = workload, workload.model, spec
        self._reporter, self.setup_seconds = Reporter(Brief(CALL, paced=True), self), 0.0
        self.check_seconds = 0.0
        self._observation: Observation | None = None
        self.trains = spec.target == "train"
        self._ranks = int(os.environ["TUNE_INSTANCES"]) if self.trains else 1
        self._split_batches = self._ranks > 1 and not spec.data
        self._latest: Any = None
        self._error: float | None = None
        self._first_answer: list[float] | None = None
        if self.trains and (workload.loss is None or workload.optimizer is None):
            self._fail(Cause.INPUT, "training needs a Workload with a loss and an optimizer")
        self._optimizer = workload.optimizer if self.trains else None
        closure = self._optimizer and inspect.signature(self._optimizer.step).parameters.get("closure")
        self._needs_closure = bool(closure and closure.default is closure.empty)
        workload.model.train(self.trains)
        self._reporter.begin()
        began, self._changes_model = time.monotonic(), ModelOptions.from_environment() != ModelOptions()
        if self._changes_model or lowers_math_mode(os.environ):
            batches = list(itertools.islice(self._epoch(), BATCHES_AT_HAND))
            try:
                self._error = self._admit(spec, batches)
            except WrongAnswer as wrong:
                self._fail(Cause.ACCURACY, str(wrong))
        if self._ranks > 1:
            self._join_ranks(os.path.join(os.path.dirname(os.environ[CHANNEL]), "rendezvous"))
        self._sample = None
        if spec.keeps_sample:
            from tuner._runtime.hook.events import Events
            from tuner._worker.watch.call_sample import CallSample

            self._sample = CallSample(self._reporter.aside)
            Events([self._sample], self._reporter.fail)
        self.setup_seconds = time.monotonic() - began

    def run(self) -> None:
        torch.set_grad_enabled(self.trains)
        if self._spec.is_own:
            self._first_step()
        while True:
            for batch in self._epoch():
                self._reporter.step(Step(CALL, "one step", self._step(batch)))

    @property
    def problem(self) -> GaveUp | None:
        # Outputs may hold infinities on purpose, as masked logits do.
        if any((~x.isfinite() if self.trains else x.isnan()).any() for x in tensors_in(self._latest)):
            return GaveUp(Cause.NAN.value, f"the {'loss' if self.trains else 'output'} is not a finite number")
        return None

    @contextlib.contextmanager
    def observing(self) -> Iterator[bool]:
        if self._observation or not self._changes_model:
            yield False
            return
        self._observation = Observation()
        self._observation.start()
        yield True
        self._observation.stop()

    def report(self, order: Prove | None = None, step_trace: str | None = None) -> Report:
        workload, found = self._workload, None
        fast_path = self._observation.fast_path() if self._observation else None
        if order and order.survey_model:
            found = survey(workload.model, self._optimizer, Call.of(workload.inputs), workload.call)
        rank = int(os.environ.get("TUNE_INSTANCE", 0))
        return Report(evidence.collect(self._facts(), step_trace, fast_path, found), Answers(), rank)

    def watched(self) -> None:
        """Its time is all the model's."""

    def hold(self) -> Callable[[Fork], None] | None:
        return self._sample.close() if self._sample else None

    def _fail(self, cause: Cause, detail: str) -> NoReturn:
        self._reporter.give_up(GaveUp(cause.value, detail))

    def _admit(self, spec: WorkloadSpec, batches: Sequence[tuple[Any, Any]]) -> float | None:
        return admit(self._workload, spec, batches, self._train_on)

    def _first_step(self) -> None:
        """It is on the same batch in every launch, whatever a loader does. Of several ranks, the first is checked."""
        batch, expected = (self._workload.inputs, self._workload.targets), self._spec.first_answer
        torch.manual_seed(0)
        samples = self._step(self._share_of(batch) if self._split_batches else batch)
        self._first_answer = first_answer.sketch_of(self._latest)
        if expected and (self._ranks == 1 or os.environ["RANK"] == "0"):
            what = "its first loss" if self.trains else "its first outputs"
            try:
                first_answer.require_as_before(self._first_answer, expected, self._error, what)
            except WrongAnswer as wrong:
                self._fail(Cause.ACCURACY, str(wrong))
        self._reporter.step(Step(CALL, "one step", samples))

    def _step(self, batch: tuple[Any, Any]) -> int:
        """The units of work that it did."""
        self._latest = self._train_on(batch) if self.trains else Call.of(batch[0]).on(self._forward)
        count = self._workload.count
        return count(batch[0], self._latest) if count else samples_in(batch[0])

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        call = self._workload.call
        return call(self._model, *args, **kwargs) if call else self._model(*args, **kwargs)

    def _train_on(self, batch: tuple[Any, Any]) -> Any:
        optimizer, loss_of, (inputs, targets) = self._optimizer, self._workload.loss, batch
        assert optimizer is not None and loss_of is not None

        def closure() -> Any:
            optimizer.zero_grad()
            outputs = Call.of(inputs).on(self._forward)
            loss = loss_of(outputs) if targets is None else loss_of(outputs, targets)
            loss.backward()
            return loss

        # LBFGS works the loss out several times in a step.
        if self._needs_closure:
            return optimizer.step(closure)
        loss = closure()
        optimizer.step()
        return loss

    def _facts(self) -> WorkFacts:
        checksum = None
        if self._ranks > 1:
            checksum = sum(float(weights.detach().double().sum()) for weights in self._model.parameters())
        return WorkFacts(
            self.trains,
            builds_model=True,
            accuracy_error=self._error,
            weights_checksum=checksum,
            unit=self._workload.unit or "sample",
            first_answer=self._first_answer,
        )

    def _join_ranks(self, rendezvous: str) -> None:
        rank = int(os.environ["RANK"])
        torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=self._ranks)
        self._model = torch.nn.parallel.DistributedDataParallel(self._model, gradient_as_bucket_view=True)

    def _epoch(self) -> Iterator[tuple[Any, Any]]:
        workload, empty = self._workload, True
        for batch in [(workload.inputs, workload.targets)] if workload.batches is None else workload.batches:
            empty = False
            yield self._share_of(batch) if self._split_batches else batch
        if empty:
            self._fail(Cause.INPUT, "the Workload's batches ran out; give a list or a DataLoader, not a generator")

    def _share_of(self, batch: tuple[Any, Any]) -> Any:
        """This rank's part, so that the global batch stays what it is with one instance."""
        size, rank = samples_in(batch[0]), int(os.environ["RANK"])
        if size < self._ranks:
            self._fail(Cause.UNFIT, f"a batch of {size} cannot be shared among {self._ranks} ranks")
        return pytree.tree_map_only(
            torch.Tensor, lambda x: x.tensor_split(self._ranks)[rank] if x.dim() and len(x) == size else x, batch
        )
