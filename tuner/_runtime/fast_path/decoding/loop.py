"""Recognises the loop of transformers' `generate`, and whether any code of the user's can run between its tokens."""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from tuner._runtime.fast_path.decoding.step import ENCODED, Step, halves_of, sources_of
from tuner._runtime.fast_path.decoding.stock import MODEL_LIBRARIES, package_of

_GREEDY_OR_SAMPLING, _BEAMS, _FIRST_STEP = "_sample", "_beam_search", "_prefill"
# Among a frame's locals, a loop lives exactly as long as that does.
_LOCAL = "=tune"


class Reordering(NamedTuple):
    """What beam search has done to the cache since the last step."""

    before: list[Tensor]
    order: Tensor


class ClosedLoop:
    """One call of `generate`, in which only its own code runs. So what was checked for one token holds for all."""

    def __init__(self, *, reorders: bool, returns_cache: bool) -> None:
        self._reorders, self.returns_cache = reorders, returns_cache
        # What the model was found to be.
        self.checked: object = None
        self._reordering: Reordering | None = None
        self._cache: Any = None
        self._sources: Tensor | None = None

    def take_reordering(self) -> Reordering | None:
        """Each step must take it, whether or not the step then runs in OpenVINO."""
        # A long prompt may take several steps, with no reordering between them.
        self._stop_listening()
        reordering, self._reordering = self._reordering, None
        return reordering

    def hear_of_reordering(self, cache: Any, step: Step, past: list[Tensor]) -> None:
        """Beam search reorders the cache once after each step. OpenVINO can then do the same to its own."""
        if not self._reorders:
            return
        if ENCODED in step.tensors and self._sources is None:
            self._sources = sources_of(step)
        self._cache, cache.reorder_cache = cache, functools.partial(self._reorder, cache, past)

    def _stop_listening(self) -> None:
        if self._cache is not None:
            del self._cache.reorder_cache
            self._cache = None

    def _reorder(self, cache: Any, past: list[Tensor], order: Tensor) -> None:
        self._stop_listening()
        # The beams of one input share its encoder's outputs, whose keys and values are most of the cache.
        if self._sources is not None and self._sources[order].equal(self._sources):
            cache = halves_of(cache, is_paired=True)[0]
        cache.reorder_cache(order)
        self._reordering = Reordering(past, order)


def generating_frame() -> FrameType | None:
    """The nearest caller outside torch and tune, if it is transformers' generation, which takes logits in any dtype."""
    frame: Any = sys._getframe(1)
    while frame and package_of(frame) in ("tuner", "torch"):
        frame = frame.f_back
    is_generating = frame and package_of(frame) == "transformers" and ".generation" in frame.f_globals["__name__"]
    return frame if is_generating else None


def closed_loop_in(frame: FrameType | None, model: Any) -> ClosedLoop | None:
    if frame and frame.f_code.co_name == _FIRST_STEP:
        frame = frame.f_back
    if frame is None or frame.f_code.co_name not in (_GREEDY_OR_SAMPLING, _BEAMS):
        return None
    names = frame.f_locals
    if _LOCAL not in names:
        names[_LOCAL] = _new_loop(frame, names, model)
    loop: ClosedLoop | None = names[_LOCAL]
    return loop


def _new_loop(frame: FrameType, names: dict[str, Any], model: Any) -> ClosedLoop | None:
    if names.get("self") is not model or names.get("streamer") is not None or sys.gettrace() or sys.getprofile():
        return None
    lists = [names.get("logits_processor"), names.get("stopping_criteria")]
    if not all(isinstance(each, list) for each in lists):
        return None
    helpers = [helper for each in lists for helper in (each, *(each or ()))]
    called = [type(each).__call__ for each in helpers] + helpers
    called += [value for each in helpers for value in getattr(each, "__dict__", {}).values()]
    called += [getattr(model, name, None) for name in frame.f_code.co_names if not name.startswith("__")]
    if not all(map(_is_of_a_library, filter(callable, called))):
        return None
    reorders = frame.f_code.co_name == _BEAMS and not hasattr(model, "_reorder_cache")
    is_given = any(hasattr(each, "_is_user_defined") for each in names.get("model_kwargs", {}).values())
    return ClosedLoop(reorders=reorders, returns_cache=is_given or bool(names.get("return_dict_in_generate", True)))


def _is_of_a_library(function: Any) -> bool:
    """A wrapper takes the name of the module of what it wraps, but not its globals."""
    names = getattr(function, "__globals__", None)
    module = type(function).__module__ if names is None else str(names.get("__name__"))
    return module.partition(".")[0] in MODEL_LIBRARIES
