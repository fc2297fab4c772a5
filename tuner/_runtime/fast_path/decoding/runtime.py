"""The converted models of one form of call, and the texts that are being written with them.

The program's own cache stays whole and ordinary, so torch can take over at any token. OpenVINO keeps a second one,
which is loaded from the program's whenever that is not the very one that the last step left.
"""

from __future__ import annotations

import contextlib
import json
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuner._runtime.backends import openvino
from tuner._runtime.backends.interface import Refusal, RuntimeReport
from tuner._runtime.backends.support.openvino_model import Model
from tuner._runtime.fast_path.decoding.convert import ACROSS, FACTS, MODEL
from tuner._runtime.fast_path.decoding.loop import Reordering
from tuner._runtime.fast_path.decoding.step import Results, Step, dimensions_of, sources_of
from tuner._runtime.fast_path.weights import Doorbell

# A cache that grows in place has memory for this many times its tokens.
_ROOM = 1.5
# Each holds a second copy of its cache. Past this many, one must load its cache again when it goes on.
_MOST_TEXTS = 8


class Runtime:
    def __init__(self, folder: Path, dtype: str) -> None:
        precision = {"KV_CACHE_PRECISION": "bf16" if dtype == "bf16" else "f32"}
        files = [folder / name for name in (MODEL, ACROSS) if (folder / name).exists()]
        self._compiled = [Model(file, dtype, precision) for file in files]
        self.longest: int = json.loads((folder / FACTS).read_text())["longest"]
        # Those that no call is using, from the longest unused on.
        self._texts: list[Text] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def text_for(self, step: Step, reordering: Reordering | None = None) -> Iterator[Text]:
        """The one that the step goes on with, or else one whose cache the program has dropped."""
        if reordering:
            step = step._replace(past=reordering.before)
        with self._lock:
            ended = [each for each in self._texts if each.has_ended()]
            text = next((each for each in self._texts if each.goes_on_with(step)), None) or next(iter(ended), None)
            if text is None and len(self._texts) >= _MOST_TEXTS:
                text = self._texts[0]
            self._texts = [each for each in self._texts if each is not text and each not in ended]
        text = text or Text(self._compiled)
        try:
            yield text
        finally:
            with self._lock:
                self._texts.append(text)

    def report(self) -> RuntimeReport:
        return self._compiled[0].report(by_weights=True)


class _Handed:
    """Tensors that the program was given, for as long as it has neither replaced them nor written to them."""

    def __init__(self, tensors: Sequence[Tensor] = (), bases: Sequence[Tensor] = ()) -> None:
        self._tensors, self._bases = list(map(weakref.ref, tensors)), bases
        self._versions = [each._version for each in bases]
        self._doorbells = list(map(Doorbell, bases))

    def are_dropped(self) -> bool:
        return not self._tensors or self._tensors[0]() is None

    def begin_as(self, tensors: Sequence[Tensor]) -> bool:
        return bool(tensors and self._tensors) and self._tensors[0]() is tensors[0]

    def are(self, tensors: Sequence[Tensor]) -> bool:
        own = [each() for each in self._tensors]
        is_same = len(tensors) == len(own) > 0 and all(map(operator.is_, tensors, own))
        is_same = is_same and not any(each.has_rung() for each in self._doorbells)
        return is_same and [each._version for each in self._bases] == self._versions


class Text:
    """The requests for one text. A step is `load`, `run` and, if its results are to be used, `hand_over`."""

    def __init__(self, models: Sequence[Model]) -> None:
        """The model of a step and, after it, any that works on the encoder's outputs."""
        self._models, self._requests = models, [each.request() for each in models]
        self._request = self._requests[0].value
        self._states = sorted(self._request.query_state(), key=lambda state: int(state.name))
        self._past, self._across = _Handed(), _Handed()
        self._cache: Tensor | None = None
        self.across: list[Tensor] = []
        # The same, once the request has been given them.
        self._arrays: list[Any] | None = None
        # The order into which the next run must first put the rows of OpenVINO's cache.
        self._order: Tensor | None = None

    def has_ended(self) -> bool:
        return self._past.are_dropped()

    def goes_on_with(self, step: Step) -> bool:
        return self._past.begin_as(step.past) or self._across.begin_as(step.across)

    def load(self, step: Step, reordering: Reordering | None = None) -> None:
        """Brings OpenVINO's cache in line with the program's."""
        self._order = None
        if reordering and self._past.are(reordering.before):
            self._cache, self._order = None, reordering.order
        elif not self._past.are(step.past):
            self._cache = None
            self._request.reset_state()
            self._require_shapes(step.past, len(self._states), step.sizes["rows"], step.sizes["past"])
            for state, tensor in zip(self._states, step.past):
                state.state = openvino.load().Tensor(_array(tensor))
        if not self._across.are(step.across):
            self._require_shapes(step.across, len(self._states), step.sizes["rows"], step.sizes.get("source"))
            self.across = [each.to(torch.float32, copy=True).contiguous() for each in step.across]
            self._across, self._arrays = _Handed(), None
        # Until the results are handed over, the two caches differ.
        self._past = _Handed()

    def past(self) -> list[Tensor]:
        """In fp32, which the program's cache may not have."""
        rows = slice(None) if self._order is None else self._order
        return [torch.from_numpy(state.state.data.copy()).float()[rows] for state in self._states]

    def run(self, step: Step) -> Results:
        arrays = [_array(each) for each in step.tensors.values()]
        if not self._states:
            return Results(_infer(self._models[0], self._request, arrays)[0], None, [])
        order, self._order = self._order, None
        beams = _array((torch.arange(step.sizes["rows"]) if order is None else order).int())
        if len(self._models) > 1 and not self.across:
            self.across = self._of_the_encoders_outputs(step)
        if self._arrays is None:
            self._arrays = list(map(_array, self.across))
            _give(self._request, self._arrays, len(arrays))
        _give(self._request, [beams], len(arrays) + len(self.across))
        output, added = _infer(self._models[0], self._request, arrays)
        return Results(output, added, self.across)

    def hand_over(
        self, step: Step, added: Tensor, dtype: torch.dtype, *, grows_in_place: bool
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The program's cache after the step: for its tokens, and for the encoder's outputs."""
        before, length, earlier = step.sizes["past"], step.sizes["all"], self._cache
        # What is made in inference mode does not count the writes to it.
        with torch.inference_mode(False):
            if self._cache is None or self._cache.shape[3] < length or not grows_in_place:
                room = int(_ROOM * length) if grows_in_place else length
                self._cache = torch.empty(*added.shape[:3], room, added.shape[4], dtype=dtype)
                if step.past:
                    self._cache[:, :, :, :before] = (
                        torch.stack(step.past) if earlier is None else earlier[:, :, :, :before]
                    )
            self._cache[:, :, :, before:length] = added
            past = self._cache[:, :, :, :length].unbind()
            self._past = _Handed(past, [self._cache])
            if step.across or not self.across:
                return past, step.across
            across = [each.to(dtype, copy=True) for each in self.across]
        self._across = _Handed(across, across)
        return past, across

    def _of_the_encoders_outputs(self, step: Step) -> list[Tensor]:
        """Their keys and values, which are worked out once for all the beams of an input."""
        sources = sources_of(step)
        firsts = torch.searchsorted(sources, sources.unique())
        given = [x[firsts] if dimensions_of(name, step.tensors)[0] == "rows" else x for name, x in step.tensors.items()]
        arrays = [*map(_array, given), _array(torch.arange(len(firsts)).int())]
        return [each[sources] for each in _infer(self._models[1], self._requests[1].value, arrays)]

    @staticmethod
    def _require_shapes(tensors: Sequence[Tensor], count: int, rows: int, length: int | None) -> None:
        if tensors and (len(tensors) != count or any(each.shape[::2] != (rows, length) for each in tensors)):
            raise Refusal("its cache does not have the shape of its inputs")


def _array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().contiguous().numpy()


def _give(request: Any, arrays: Sequence[Any], first: int) -> None:
    """The request does not keep them alive."""
    tensor = openvino.load().Tensor
    for index, array in enumerate(arrays, first):
        request.set_input_tensor(index, tensor(array, shared_memory=True))


def _infer(model: Model, request: Any, arrays: Sequence[Any]) -> list[Tensor]:
    _give(request, arrays, 0)
    model.infer(request)
    # The request writes its next outputs to the same memory.
    return [torch.from_numpy(output.data.copy()) for output in request.output_tensors]
