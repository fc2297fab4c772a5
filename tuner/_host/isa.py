"""oneDNN's instruction set levels: which a CPU has, and which one a process uses."""

from collections.abc import Collection

_CORE = {"avx512f", "avx512bw", "avx512vl", "avx512dq"}
_BF16 = _CORE | {"avx512_vnni", "avx512_bf16"}

# The order is partial: AVX2_VNNI is not below AVX512_CORE.
LEVELS = {
    "SSE41": {"sse4_1"},
    "AVX": {"avx"},
    "AVX2": {"avx2"},
    "AVX2_VNNI": {"avx2", "avx_vnni"},
    "AVX512_CORE": _CORE,
    "AVX512_CORE_VNNI": _CORE | {"avx512_vnni"},
    "AVX512_CORE_BF16": _BF16,
    "AVX512_CORE_FP16": _BF16 | {"avx512_fp16", "avx_vnni"},
    "AVX512_CORE_AMX": _BF16 | {"amx_tile", "amx_int8", "amx_bf16"},
    "ADVANCED_SIMD": {"asimd"},
}

# oneDNN names its level in prose that changes between versions. The first row whose words all occur decides.
_PROSE = (
    (("amx",), "AVX512_CORE_AMX"),
    (("avx10",), "AVX512_CORE_FP16"),
    (("avx 10",), "AVX512_CORE_FP16"),
    (("avx-512", " float16"), "AVX512_CORE_FP16"),
    (("avx-512", "bfloat16"), "AVX512_CORE_BF16"),
    (("avx-512", "boost"), "AVX512_CORE_VNNI"),
    (("avx-512",), "AVX512_CORE"),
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
    """Whether oneDNN has kernels for the dtype at this x86 level. bf16 is emulated below AVX512_CORE_BF16."""
    if dtype == "bf16":
        return level.startswith("AVX512")
    if dtype == "fp16":
        return level in ("AVX512_CORE_FP16", "AVX512_CORE_AMX")
    return True
