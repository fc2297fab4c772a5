"""oneDNN's variables."""

from tuner._host.isa import ALIASES, LEVELS
from tuner._space.catalog.model import outside_torch
from tuner._space.setting import Context, Setting, differs, when
from tuner._space.values import Value, count, one_of

_ALIASES = {name.lower(): level for name, level in ALIASES.items()}


def _levels(context: Context) -> list[Value]:
    levels = context.hardware.isa_levels
    if "ADVANCED_SIMD" in levels and "sve" not in context.hardware.flags:
        return [None]
    # The levels below AVX2 only lose, where there is AVX2.
    return [None, *levels[levels.index("AVX2") if "AVX2" in levels else 0 :]]


def _highest_level(context: Context) -> Value:
    """Arm's one cap lies below SVE, which has no name."""
    levels = context.hardware.isa_levels
    return levels[-1] if levels and "ADVANCED_SIMD" not in levels else None


SETTINGS = (
    Setting(
        "isa",
        "The highest instruction set that oneDNN may use",
        one_of(*LEVELS, sse4_1="SSE41", avx512="AVX512_CORE", amx="AVX512_CORE_AMX", **_ALIASES),
        variable="ONEDNN_MAX_CPU_ISA",
        auto=_levels,
        implied=_highest_level,
        moot=outside_torch,
        obstacle=lambda value, context: when(
            value not in context.hardware.isa_levels,
            f"this CPU lacks it (it has {', '.join(context.hardware.isa_levels) or 'no known level'})",
        ),
        check=lambda value, proof: differs(proof.isa or "no oneDNN level", value),
    ),
    Setting(
        "onednn_fpmath",
        "Let oneDNN compute fp32 operations in bf16",
        one_of("bf16", bfloat16="bf16"),
        variable="ONEDNN_DEFAULT_FPMATH_MODE",
        env=lambda value: {"ONEDNN_DEFAULT_FPMATH_MODE": "BF16"},
        obstacle=lambda value, context: when(
            not {"amx_bf16", "bf16"} & set(context.hardware.flags), "it needs AMX, or bf16 on Arm"
        ),
        futile=lambda value, context: when(
            context.command and not context.hooked, "it changes numerics, and a plain command has no accuracy gate"
        ),
        moot=lambda settings: (
            outside_torch(settings)
            or when(settings.get("dtype", "fp32") != "fp32", "the model is not fp32")
            or when(
                settings.get("isa") not in (None, "ADVANCED_SIMD") and "AMX" not in str(settings["isa"]),
                "the ISA is capped below AMX",
            )
        ),
    ),
    Setting(
        "onednn_cache",
        "How many compiled oneDNN primitives are kept (1024 by default)",
        count(0),
        variable="ONEDNN_PRIMITIVE_CACHE_CAPACITY",
        futile=lambda value, context: when(not context.shapes_vary, "the input shapes do not vary"),
        moot=outside_torch,
    ),
    Setting(
        "ideep_cache",
        "How many of oneDNN's operators torch keeps ready, with their reordered weights",
        count(1),
        variable="LRU_CACHE_CAPACITY",
        futile=lambda value, context: when(
            "ADVANCED_SIMD" not in context.hardware.isa_levels, "it matters only on Arm"
        ),
        moot=outside_torch,
    ),
)
