"""Steps a workload for ever: forward for inference; forward, backward and update for training."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tuner._backends.support.calls import Call, samples_in, tensors_in
from tuner._core.failures import Cause
from tuner._core.judge import WrongAnswer
from tuner._core.tolerance import lowers_math_mode
from tuner._worker.api import Workload
from tuner._worker.gate.admission import BATCHES_AT_HAND, admit
from tuner._worker.options import ModelOptions
from tuner._worker.protocol import CHANNEL, ModelSurvey, WorkFacts, WorkloadSpec
from tuner._worker.step_control import StepControl
from tuner._worker.survey import survey


class Loop:
    def __init__(self, workload: Workload, spec: WorkloadSpec, control: StepControl) -> None:
        self._workload, self._control, self._model = workload, control, workload.model
        self._training = spec.target == "train"
        self._ranks = int(os.environ["TUNE_INSTANCES"]) if self._training else 1
        self._split_batches = self._ranks > 1 and not spec.data
        self._latest: Any = None
        self._error: float | None = None
        if self._training and (workload.loss is None or workload.optimizer is None):
            control.fail(Cause.INPUT, "training needs a Workload with a loss and an optimizer")
        self._optimizer = workload.optimizer if self._training else None
        closure = self._optimizer and inspect.signature(self._optimizer.step).parameters.get("closure")
        self._needs_closure = bool(closure and closure.default is closure.empty)
        workload.model.train(self._training)
        self._order = control.wait_to_prepare()
        if ModelOptions.from_environment() != ModelOptions() or lowers_math_mode(os.environ):
            batches = list(itertools.islice(self._epoch(), BATCHES_AT_HAND))
            try:
                self._error = self._admit(spec, batches)
            except WrongAnswer as wrong:
                control.fail(Cause.ACCURACY, str(wrong))
        if self._ranks > 1:
            self._join_ranks(os.path.join(os.path.dirname(os.environ[CHANNEL]), "rendezvous"))

    def run(self) -> None:
        torch.set_grad_enabled(self._training)
        while True:
            for batch in self._epoch():
                self._control.step_done(self._step(batch))

    def survey(self) -> ModelSurvey:
        return survey(self._workload.model, self._optimizer, Call.of(self._workload.inputs), self._workload.call)

    def _admit(self, spec: WorkloadSpec, batches: Sequence[tuple[Any, Any]]) -> float | None:
        self._control.observes_warm_up = self._order.observe_fast_path
        return admit(self._workload, spec, batches, self._train_on)

    def _step(self, batch: tuple[Any, Any]) -> int:
        """The units of work that it did."""
        self._latest = self._train_on(batch) if self._training else Call.of(batch[0]).on(self._forward)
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

    def check(self) -> None:
        # Outputs may hold infinities on purpose, as masked logits do.
        if any((~x.isfinite() if self._training else x.isnan()).any() for x in tensors_in(self._latest)):
            self._control.fail(Cause.NAN, f"the {'loss' if self._training else 'output'} is not a finite number")

    def facts(self) -> WorkFacts:
        checksum = None
        if self._ranks > 1:
            checksum = sum(float(weights.detach().double().sum()) for weights in self._model.parameters())
        return WorkFacts(
            self._training,
            builds_model=True,
            accuracy_error=self._error,
            weights_checksum=checksum,
            unit=self._workload.unit or "sample",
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
            self._control.fail(
                Cause.INPUT, "the Workload's batches ran out; give a list or a DataLoader, not a generator"
            )

    def _share_of(self, batch: tuple[Any, Any]) -> Any:
        """This rank's part, so that the global batch stays what it is with one instance."""
        size, rank = samples_in(batch[0]), int(os.environ["RANK"])
        if size < self._ranks:
            self._control.fail(Cause.UNFIT, f"a batch of {size} cannot be shared among {self._ranks} ranks")
        return pytree.tree_map_only(
            torch.Tensor, lambda x: x.tensor_split(self._ranks)[rank] if x.dim() and len(x) == size else x, batch
        )
