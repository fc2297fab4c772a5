"""Combinations of settings that the CPU itself shows to be of no use."""

from tuner._host.isa import emulates_bf16, lacks_bf16
from tuner._runtime.base.tolerance import is_lossy
from tuner._space.catalog.model import backend_in
from tuner._space.space import Space
from tuner._space.values import Settings


def is_futile(space: Space, settings: Settings) -> bool:
    levels, cap = space.context.hardware.isa_levels, settings.get("isa")
    if settings.get("dtype") != "bf16":
        return not is_lossy(settings) and _repeats_another_cap(space, cap)
    trains = space.context.training or bool(space.survey and space.survey.is_frozen is False)
    # torch already gives its products in 16 bits to oneDNN.
    if trains and backend_in(settings).prepare_layer:
        return True
    if lacks_bf16(levels):
        return backend_in(settings).packs_weights
    # A cap would make oneDNN emulate what the CPU has.
    return cap is not None and emulates_bf16(str(cap)) and bool(levels) and not emulates_bf16(levels[-1])


def _repeats_another_cap(space: Space, cap: object) -> bool:
    """For fp32, oneDNN's x86 levels differ only in their vectors' width, so AVX2 is the one cap to try."""
    axis = space.axes.get("isa")
    if not axis or axis.explicit or cap in (None, "ADVANCED_SIMD"):
        return False
    # A program may choose a precision of its own, and then its dtype is not searched.
    is_ours = space.context.hooked and any(axis.name == "dtype" for axis in space.searched)
    is_narrower = cap == "AVX2" and "AVX512_CORE" in space.context.hardware.isa_levels
    return (is_ours or not space.context.command) and not is_narrower
