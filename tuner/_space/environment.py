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


def is_cleared(name: str) -> bool:
    return is_tuning_variable(name) and not re.fullmatch(SAFEGUARD_PATTERN, name)


def is_tuning_variable(name: str) -> bool:
    return re.fullmatch(TUNING_PATTERN, name) is not None


def preloads_in(environment: Mapping[str, str]) -> list[str]:
    return environment.get("LD_PRELOAD", "").replace(":", " ").split()


def tuning_variables(environment: Mapping[str, str]) -> dict[str, str]:
    found = {name: value for name, value in sorted(environment.items()) if is_cleared(name)}
    if libraries := [path for path in preloads_in(environment) if kind_of(path)]:
        found["LD_PRELOAD"] = ":".join(libraries)
    return found


def without_tuning(environment: Mapping[str, str]) -> dict[str, str]:
    """Preloads other than allocators and OpenMP runtimes stay: the program may need them."""
    kept = {
        name: value
        for name, value in environment.items()
        if not is_cleared(name) and not name.startswith("TUNE_") and name != "LD_PRELOAD"
    }
    if others := [path for path in preloads_in(environment) if not kind_of(path)]:
        kept["LD_PRELOAD"] = ":".join(others)
    return kept


def overlay(environment: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Search paths go in front of the inherited ones; other variables replace theirs."""
    merged = {**environment, **variables}
    for name in {"LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONPATH"} & environment.keys() & variables.keys():
        merged[name] = ":".join(dict.fromkeys(filter(None, f"{variables[name]}:{environment[name]}".split(":"))))
    return merged
