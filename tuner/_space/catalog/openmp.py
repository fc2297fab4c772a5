"""The OpenMP runtime and its variables. KMP_* does nothing under GNU's, and OMP_PROC_BIND ruins Intel's."""

from tuner._host.libraries import LIBRARIES
from tuner._space.catalog.model import outside_torch
from tuner._space.proof import Proof
from tuner._space.setting import Context, Setting, differs, when
from tuner._space.values import Settings, Value, count, one_of

_PROC_BIND_CODES: dict[Value, int] = {"false": 0, "true": 1, "close": 3, "spread": 4}
_KMP_AFFINITY: dict[Value, str] = {"compact": "granularity=fine,compact,1,0", "scatter": "granularity=fine,scatter"}
_GNU_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
BINDING = (*_GNU_BINDING, "KMP_AFFINITY")
SHARED_CPUS = "under a CPU quota without a mask, every container would bind its threads to the same CPUs"


def _needs(runtime: str, settings: Settings) -> str | None:
    if settings.get("openmp", "gnu") != runtime:
        return f"it needs openmp={runtime}"
    return outside_torch(settings) or when(settings.get("threads_per_instance") == 1, "there is one thread")


def _binds_to_shared_cpus(value: Value, context: Context) -> str | None:
    return when(context.hardware.is_shared and value != "false", SHARED_CPUS)


def _bound_threads(value: Value, proof: Proof) -> str | None:
    narrowest = min(map(len, proof.thread_masks))
    return when(len(proof.cpus) > 1 and narrowest == len(proof.cpus), "unbound threads")


SETTINGS = (
    Setting(
        "openmp",
        "GNU's OpenMP runtime, which torch links, or Intel's, preloaded",
        one_of("gnu", "intel", gomp="gnu", iomp="intel"),
        default="gnu",
        preload=lambda value: "iomp",
        obstacle=lambda value, context: when(
            "iomp" not in context.software.libraries, f"libiomp5 is not installed ({LIBRARIES['iomp'].install})"
        ),
        moot=outside_torch,
        conflict=lambda settings: when(
            any(settings.get(name) is not None for name in _GNU_BINDING),
            "with GNU's binding variables, Intel OpenMP puts all threads on one CPU; bind with kmp_affinity",
        ),
        check=lambda value, proof: differs(proof.openmp, value),
        major=True,
    ),
    Setting(
        "omp_proc_bind",
        "GNU: bind threads to places",
        one_of("close", "spread", "true", "false"),
        variable="OMP_PROC_BIND",
        futile=_binds_to_shared_cpus,
        moot=lambda settings: _needs("gnu", settings),
        check=lambda value, proof: when(proof.proc_bind != _PROC_BIND_CODES[value], f"policy {proof.proc_bind}"),
    ),
    Setting(
        "omp_places",
        "GNU: what a place is",
        one_of("cores", "threads", "sockets"),
        variable="OMP_PLACES",
        futile=_binds_to_shared_cpus,
        moot=lambda settings: (
            _needs("gnu", settings) or when(settings.get("omp_proc_bind") == "false", "nothing is bound")
        ),
        check=lambda value, proof: when(proof.places == 0, "no places"),
    ),
    Setting(
        "omp_wait_policy",
        "GNU: whether idle threads spin or sleep",
        one_of("active", "passive"),
        variable="OMP_WAIT_POLICY",
        moot=lambda settings: _needs("gnu", settings),
    ),
    Setting(
        "gomp_spincount",
        "GNU: spins before an idle thread sleeps",
        count(0, "infinite"),
        variable="GOMP_SPINCOUNT",
        moot=lambda settings: _needs("gnu", settings),
    ),
    Setting(
        "kmp_affinity",
        "Intel: bind threads to CPUs",
        one_of("compact", "scatter", **{text: str(name) for name, text in _KMP_AFFINITY.items()}),
        variable="KMP_AFFINITY",
        futile=_binds_to_shared_cpus,
        env=lambda value: {"KMP_AFFINITY": _KMP_AFFINITY[value]},
        moot=lambda settings: _needs("intel", settings),
        check=_bound_threads,
    ),
    Setting(
        "kmp_blocktime",
        "Intel: milliseconds that an idle thread spins",
        count(0, "infinite"),
        variable="KMP_BLOCKTIME",
        moot=lambda settings: _needs("intel", settings),
        check=lambda value, proof: differs(proof.blocktime, value) if isinstance(value, int) else None,
    ),
    Setting(
        "kmp_hw_subset",
        "Intel: keep to one hardware thread of each core",
        one_of("1t"),
        variable="KMP_HW_SUBSET",
        futile=lambda value, context: when(not context.hardware.has_smt, "the cores have no SMT siblings"),
        moot=lambda settings: (
            _needs("intel", settings) or when(settings.get("smt"), "smt asks for all hardware threads")
        ),
    ),
)
