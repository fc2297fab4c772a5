"""Steps a workload for ever: forward for inference; forward, backward and update for training."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch

from tuner._backends.tensors import as_call, map_tensors, samples_in, tensors_in
from tuner._core.failures import Cause
from tuner._worker.accuracy import AccuracyGate, loss_of
from tuner._worker.api import Workload
from tuner._worker.options import ModelOptions
from tuner._worker.prepare import prepare
from tuner._worker.protocol import CHANNEL, Preparing, WorkFacts, WorkloadSpec
from tuner._worker.step_control import StepControl

_CALIBRATION_BATCHES = 8
_DEFAULT_TOLERANCE = {"outputs": 0.05, "loss": 0.05, "accuracy": 0.01}


class Loop:
    def __init__(self, workload: Workload, spec: WorkloadSpec, control: StepControl) -> None:
        self._workload, self._control = workload, control
        self._training = spec.target == "train"
        self._ranks = int(os.environ["TUNE_INSTANCES"]) if self._training else 1
        self._split_batches = self._ranks > 1 and not spec.data
        self._latest: Any = None
        self._error: float | None = None
        if self._training and (workload.loss is None or workload.optimizer is None):
            control.fail(Cause.INPUT, "training needs a Workload with a loss and an optimizer")
        workload.model.train(self._training)
        options = ModelOptions.from_environment()
        changes_numerics = (options.dtype, options.backend) != ("fp32", "eager")
        changes_numerics |= "ONEDNN_DEFAULT_FPMATH_MODE" in os.environ
        gate = AccuracyGate(workload, training=self._training) if changes_numerics else None
        control.send(Preparing())
        batches = itertools.islice(self._batches(), _CALIBRATION_BATCHES if options.dtype == "int8" else 1)
        examples = [inputs for inputs, _ in batches]
        optimizer = workload.optimizer if self._training else None
        self._model, self._optimizer = prepare(workload.model, examples[0], options, optimizer, examples)
        if gate is not None:
            self._pass(gate, spec.tolerance)
        if self._ranks > 1:
            self._join_ranks(os.path.join(os.path.dirname(os.environ[CHANNEL]), "rendezvous"))

    def run(self) -> None:
        model, optimizer = self._model, self._optimizer
        torch.set_grad_enabled(self._training)
        for inputs, targets in self._batches():
            args, kwargs = as_call(inputs)
            if optimizer is None:
                self._latest = model(*args, **kwargs)
            else:
                optimizer.zero_grad()
                self._latest = loss_of(self._workload, model(*args, **kwargs), targets)
                self._latest.backward()
                optimizer.step()
            self._control.step_done(samples_in(inputs))

    def check(self) -> None:
        # Outputs may hold infinities on purpose, as masked logits do.
        if any((~x.isfinite() if self._training else x.isnan()).any() for x in tensors_in(self._latest)):
            self._control.fail(Cause.NAN, f"the {'loss' if self._training else 'output'} is not a finite number")

    def facts(self) -> WorkFacts:
        checksum = None
        if self._ranks > 1:
            checksum = sum(float(weights.detach().double().sum()) for weights in self._model.parameters())
        return WorkFacts(self._training, accuracy_error=self._error, weights_checksum=checksum)

    def _pass(self, gate: AccuracyGate, tolerance: float | None) -> None:
        allowed = _DEFAULT_TOLERANCE[gate.measure] if tolerance is None else tolerance
        self._error = gate.error(self._model)
        if not self._error <= allowed:
            detail = f"its {gate.measure} moved {self._error:.2%} from fp32's, past the --tolerance of {allowed:.2%}"
            self._control.fail(Cause.ACCURACY, detail)

    def _join_ranks(self, rendezvous: str) -> None:
        rank = int(os.environ["RANK"])
        torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=self._ranks)
        self._model = torch.nn.parallel.DistributedDataParallel(self._model, gradient_as_bucket_view=True)

    def _batches(self) -> Iterator[tuple[Any, Any]]:
        workload = self._workload
        while True:
            empty = True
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
        return map_tensors(lambda x: x.tensor_split(self._ranks)[rank] if x.dim() and len(x) == size else x, batch)
