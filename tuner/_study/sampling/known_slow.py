"""Tells which settings are not worth a trial, since earlier ones have shown that they cannot gain."""

import math
from collections.abc import Sequence
from functools import cached_property

from tuner._host.isa import emulates_bf16, lacks_bf16
from tuner._results.result import is_fp32
from tuner._space.catalog.model import backend_in, model_of
from tuner._space.space import Space
from tuner._space.values import Settings
from tuner._study.sampling.history import Observation
from tuner._study.thresholds import CLEAR_LEAD, TIE

# No setting of the host's makes up for a model that is this much slower on the same cores.
_FAR_BEHIND = math.log(1.25)
# Where torch has no fast kernels for fp16, it is this far behind or more, whatever the backend.
_NO_KERNELS = math.log(4)
# One run may have stalled, so it takes two, unless the result was to be expected or a second is costly.
_RUNS_TO_BELIEVE = 2


class KnownSlow:
    def __init__(self, space: Space, finished: Sequence[Observation]) -> None:
        self._space, self._finished = space, finished
        levels = space.context.hardware.isa_levels
        self._lacks_bf16 = lacks_bf16(levels)
        self._emulates = self._lacks_bf16 or (bool(levels) and emulates_bf16(levels[-1]))
        runs: dict[tuple[object, ...], list[Observation]] = {}
        for each in finished if space.setting("backend") and space.setting("dtype") else ():
            runs.setdefault(model_of(each.settings), []).append(each)
        self._lost = {model for model, own in runs.items() if self._has_lost(own)}
        margins = {"fp16": _NO_KERNELS} | ({"bf16": 0.0} if self._emulates else {})
        self._lost_dtypes = {
            dtype
            for dtype, margin in margins.items()
            if runs and self._are_behind([each for each in finished if each.settings.get("dtype") == dtype], 1, margin)
        }

    def __call__(self, settings: Settings) -> bool:
        is_bf16, cap = settings.get("dtype") == "bf16", settings.get("isa")
        if is_bf16 and self._lacks_bf16 and backend_in(settings).packs_weights:
            return True
        # A cap would make oneDNN emulate what the CPU has.
        is_hobbled = is_bf16 and not self._emulates and cap is not None and emulates_bf16(str(cap))
        has_lost = settings.get("dtype") in self._lost_dtypes or model_of(settings) in self._lost
        return is_hobbled or has_lost or self._cap_repeats_another(settings)

    def cannot_lead(self, settings: Settings) -> bool:
        """That holds too for fp32 once a lower precision has left it far behind, though its best is still reported."""
        return (is_fp32(settings) and self._fp32_is_behind) or self(settings)

    @cached_property
    def _fp32_is_behind(self) -> bool:
        exact = sorted(each.score for each in self._finished if is_fp32(each.settings))
        reduced = sorted(each.score for each in self._finished if not is_fp32(each.settings))
        if min(len(exact), len(reduced)) < _RUNS_TO_BELIEVE:
            return False
        return exact[0] - reduced[_RUNS_TO_BELIEVE - 1] > _FAR_BEHIND

    def _cap_repeats_another(self, settings: Settings) -> bool:
        """For fp32, oneDNN's x86 levels differ only in their vectors' width, so AVX2 is the one cap to try."""
        space, cap = self._space, settings.get("isa")
        axis = space.axes.get("isa")
        if not axis or axis.explicit or cap in (None, "ADVANCED_SIMD") or not is_fp32(settings):
            return False
        # A program may choose a precision of its own, and then its dtype is not searched.
        is_ours = space.context.hooked and any(axis.name == "dtype" for axis in space.searched)
        is_narrower = cap == "AVX2" and "AVX512_CORE" in space.context.hardware.isa_levels
        return (is_ours or not space.context.command) and not is_narrower

    def _has_lost(self, own: list[Observation]) -> bool:
        if all(each.is_refused for each in own):
            return True
        # Compiling costs every trial, and later every start, so it must be ahead to be worth more of them.
        if backend_in(own[0].settings).compiles:
            return self._are_behind(own, 1, -TIE) and not self._was_ahead(max(own, key=lambda each: each.number), own)
        return self._are_behind(own, _RUNS_TO_BELIEVE, _FAR_BEHIND)

    def _was_ahead(self, latest: Observation, own: list[Observation]) -> bool:
        """Later trials may have passed it with better settings of the host's, which it has yet to be given."""
        return latest.score < min(self._rivals(latest, own, before=latest.number), default=-math.inf) - CLEAR_LEAD

    def _are_behind(self, own: list[Observation], runs: int, margin: float) -> bool:
        gaps = [
            each.score - min(rivals) for each in own if each.score < math.inf and (rivals := self._rivals(each, own))
        ]
        return len(gaps) >= runs and min(gaps) > margin

    def _rivals(self, one: Observation, own: list[Observation], before: float = math.inf) -> list[float]:
        """Other models on the same cores. fp32 competes only with fp32, since the best of it is always reported."""
        return [
            other.score
            for other in self._finished
            if other not in own
            and other.number < before
            and other.score < math.inf
            and self._host_of(other.settings) == self._host_of(one.settings)
            and (is_fp32(other.settings) or not is_fp32(one.settings))
        ]

    def _host_of(self, settings: Settings) -> tuple[object, ...]:
        counts = self._space.instances(settings), self._space.cores(settings)
        return *counts, settings.get("isa"), settings.get("batch_size")
