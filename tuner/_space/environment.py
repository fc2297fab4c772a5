"""Which inherited variables tune the runtime, and so must not leak into a trial."""

import re
from collections.abc import Mapping

from tuner._host.libraries import kind_of

TUNING_PATTERN = (
    "(OMP|KMP|GOMP|ONEDNN|DNNL|MKLDNN|MALLOC|TCMALLOC|MIMALLOC)_[A-Za-z0-9_]*"
    "|MKL_(NUM_THREADS|DOMAIN_NUM_THREADS|DYNAMIC|ENABLE_INSTRUCTIONS)"
    "|(OPENBLAS|NUMEXPR|BLIS)_NUM_THREADS|GLIBC_TUNABLES|ATEN_CPU_CAPABILITY|THP_MEM_ALLOC_ENABLE|LRU_CACHE_CAPACITY"
)
# People set these to bound a program's memory, so they stay unless a setting replaces them.
SAFEGUARD_PATTERN = "(ONEDNN|DNNL|MKLDNN)_PRIMITIVE_CACHE_CAPACITY|LRU_CACHE_CAPACITY|MALLOC_ARENA_MAX"
# Other programs, such as Ray Tune, have variables that start with TUNE_ too.
OWN_PATTERN = (
    "TUNE_(ARG_[A-Za-z0-9_]*|BACKEND|BATCH_SIZE|CALLS_HELD|CHANNEL|CHANNELS_LAST|CLEAR_INHERITED|CONVERTED_MODELS|DATA_PARALLEL|DTYPE"
    "|EXPECTS_APPLY|FLUSH_DENORMAL|FORMAT|FUSED_OPTIMIZER|HOLD_THREADS|HOOK|INSTANCES?|INSTANCES_IN_ALL|INSTANCES_PER_SOCKET"
    "|LAUNCH|INT8_MODELS|LOADER_WORKERS|NUMA_BIND|PERFORMANCE_CORES_ONLY|PINNED|SHARE_PORT|SKIP_PADDING|SMT"
    "|STATIC_CACHE|STATUS|STORAGE|STREAMS|TOLERANCE|TRIAL)"
)
TUNABLES = "GLIBC_TUNABLES"
_OF_MALLOC = "glibc.malloc."


def is_cleared(name: str) -> bool:
    return is_tuning_variable(name) and not re.fullmatch(SAFEGUARD_PATTERN, name)


def is_tuning_variable(name: str) -> bool:
    return re.fullmatch(TUNING_PATTERN, name) is not None


def preloads_in(environment: Mapping[str, str]) -> list[str]:
    return environment.get("LD_PRELOAD", "").replace(":", " ").split()


def tuning_variables(environment: Mapping[str, str]) -> dict[str, str]:
    found = {name: value for name, value in sorted(environment.items()) if is_cleared(name)}
    if TUNABLES in found:
        found[TUNABLES] = _tunables(environment, of_malloc=True)
        if not found[TUNABLES]:
            del found[TUNABLES]
    if libraries := [path for path in preloads_in(environment) if kind_of(path)]:
        found["LD_PRELOAD"] = ":".join(libraries)
    return found


def without_tuning(environment: Mapping[str, str]) -> dict[str, str]:
    """Preloads other than allocators and OpenMP runtimes stay, and so do glibc's tunables other than malloc's."""
    kept = {
        name: value
        for name, value in environment.items()
        if not is_cleared(name) and not re.fullmatch(OWN_PATTERN, name) and name != "LD_PRELOAD"
    }
    if others := [path for path in preloads_in(environment) if not kind_of(path)]:
        kept["LD_PRELOAD"] = ":".join(others)
    if tunables := _tunables(environment, of_malloc=False):
        kept[TUNABLES] = tunables
    return kept


def _tunables(environment: Mapping[str, str], *, of_malloc: bool) -> str:
    entries = filter(None, environment.get(TUNABLES, "").split(":"))
    return ":".join(entry for entry in entries if entry.startswith(_OF_MALLOC) == of_malloc)


def overlay(environment: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Search paths go in front of the inherited ones; other variables, and malloc's tunables, replace theirs."""
    merged = {**environment, **variables}
    for name in {"LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONPATH"} & environment.keys() & variables.keys():
        merged[name] = ":".join(dict.fromkeys(filter(None, f"{variables[name]}:{environment[name]}".split(":"))))
    if TUNABLES in variables and (others := _tunables(environment, of_malloc=False)):
        # Of two values for one tunable, the last counts.
        entries = [entry for entry in others.split(":") if entry not in variables[TUNABLES].split(":")]
        merged[TUNABLES] = ":".join([*entries, variables[TUNABLES]])
    return merged
