"""oneDNN's instruction set levels: which a CPU has, and which one a process uses."""

from collections.abc import Collection

_CORE = {"avx512f", "avx512bw", "avx512vl", "avx512dq"}
_BF16 = _CORE | {"avx512_vnni", "avx512_bf16"}

_AMX = _BF16 | {"amx_tile", "amx_int8", "amx_bf16"}

# The order is partial: AVX2_VNNI is not below AVX512_CORE.
LEVELS = {
    "SSE41": {"sse4_1"},
    "AVX": {"avx"},
    "AVX2": {"avx2"},
    "AVX2_VNNI": {"avx2", "avx_vnni"},
    "AVX2_VNNI_2": {"avx2", "avx_vnni", "avx_ne_convert"},
    "AVX512_CORE": _CORE,
    "AVX512_CORE_VNNI": _CORE | {"avx512_vnni"},
    "AVX512_CORE_BF16": _BF16,
    "AVX512_CORE_FP16": _BF16 | {"avx512_fp16", "avx_vnni"},
    "AVX512_CORE_AMX": _AMX,
    "AVX512_CORE_AMX_FP16": _AMX | {"amx_fp16"},
    "AVX10_2_512": _BF16 | {"avx512_fp16", "avx10_2"},
    "AVX10_2_512_AMX_2": _AMX | {"avx10_2", "amx_fp8"},
    "ADVANCED_SIMD": {"asimd"},
}

# Format 1 did not know these, so they are no part of a host's identity.
LATER_LEVELS = ("AVX2_VNNI_2", "AVX512_CORE_AMX_FP16", "AVX10_2_512", "AVX10_2_512_AMX_2")
# oneDNN's other names for the same levels.
ALIASES = {
    "AVX10_1_512": "AVX512_CORE_FP16",
    "AVX10_1_512_AMX": "AVX512_CORE_AMX",
    "AVX10_1_512_AMX_FP16": "AVX512_CORE_AMX_FP16",
    "AVX10_2": "AVX10_2_512",
    "AVX10_2_AMX_2": "AVX10_2_512_AMX_2",
}

# oneDNN names its level in prose that changes between versions. The first row whose words all occur decides.
_PROSE = (
    (("amx", "float8"), "AVX10_2_512_AMX_2"),
    (("avx10.2",), "AVX10_2_512"),
    (("amx", "bfloat16, float16 and 8-bit"), "AVX512_CORE_AMX_FP16"),
    (("amx",), "AVX512_CORE_AMX"),
    (("avx10",), "AVX512_CORE_FP16"),
    (("avx 10",), "AVX512_CORE_FP16"),
    (("avx-512", " float16"), "AVX512_CORE_FP16"),
    (("avx-512", "bfloat16"), "AVX512_CORE_BF16"),
    (("avx-512", "boost"), "AVX512_CORE_VNNI"),
    (("avx-512",), "AVX512_CORE"),
    (("avx2", "bfloat16"), "AVX2_VNNI_2"),
    (("avx2", "boost"), "AVX2_VNNI"),
    (("avx2",), "AVX2"),
    (("avx",), "AVX"),
    (("sse4",), "SSE41"),
    (("sve",), "SVE"),
    (("simd",), "ADVANCED_SIMD"),
)


def levels_of(flags: Collection[str]) -> tuple[str, ...]:
    return tuple(level for level, needed in LEVELS.items() if needed.issubset(flags))


def level_in(prose: str) -> str | None:
    return next((level for words, level in _PROSE if all(word in prose.lower() for word in words)), None)


def runs_dtype(level: str, dtype: str) -> bool:
    """Whether oneDNN has kernels for the dtype at this x86 level."""
    if dtype == "bf16":
        return level.startswith(("AVX512", "AVX10")) or level == "AVX2_VNNI_2"
    if dtype == "fp16":
        return level in ("AVX512_CORE_FP16", "AVX512_CORE_AMX", *LATER_LEVELS)
    return True


def runs_natively(levels: Collection[str], dtype: str) -> bool:
    """Whether the CPU has instructions for bf16 or fp16. Of an Arm CPU the levels do not tell, so it is taken to."""
    if "AVX2" not in levels:
        return True
    return any(runs_dtype(level, dtype) and not emulates_bf16(level) for level in levels)


def lacks_bf16(levels: Collection[str]) -> bool:
    """On such a CPU, bf16 runs only through torch's own AVX2 kernels."""
    return "AVX2" in levels and not any(runs_dtype(level, "bf16") for level in levels)


def emulates_bf16(level: str) -> bool:
    return level in ("AVX512_CORE", "AVX512_CORE_VNNI")
