"""The built-in inference space of a 2 x 56-core AMX Xeon, with an invented cost model.

It tests the search in a large space. It says nothing about a real Xeon.
"""

from tests.machines import EVERYTHING, amx_xeon
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.spec import built_in_space, with_overrides

BACKENDS = {"eager": 1, "ipex": 1.1, "traced": 1.35, "traced_onednn": 1.6, "ipex_traced": 1.9}
SPEC = with_overrides(built_in_space("infer"), [("backend", tuple(BACKENDS)), "flush_denormal=false"])
SPACE = narrow(SPEC, Context(amx_xeon(), EVERYTHING, shapes_vary=False, batch_size=4), {})
ALLOCATORS = {"system": 1, "glibc_tuned": 1.1, "jemalloc": 1.12, "tcmalloc": 1.15}


def cost(settings):
    get = settings.get
    threads, isa = get("threads_per_instance") or 112, get("isa") or "AVX512_CORE_AMX"
    rate = SPACE.instances(settings) * threads / (1 + 0.03 * (threads - 1)) * (0.52 if get("smt") else 1)
    rate *= 1 - 0.15 * SPACE.instances(settings) / 112
    rate *= BACKENDS[get("backend")] * ALLOCATORS[get("allocator")] * (0.6 if isa.startswith("AVX2") else 1)
    rate *= {
        "bf16": {"AVX512_CORE_AMX": 3.5, "AVX512_CORE_FP16": 1.2, "AVX512_CORE_BF16": 1.2}.get(isa, 0.5),
        "fp16": 1.1,
    }.get(get("dtype"), 1)
    factors = {"onednn_fpmath": 1.8, "channels_last": 1.2, "numa_bind": 1.06, "huge_pages": 1.03, "kmp_affinity": 1.04}
    for name, factor in factors.items():
        rate *= factor if get(name) else 1
    sleeps = get("omp_wait_policy") == "passive" or get("kmp_blocktime") == 0
    return 1 / (rate * (0.85 if sleeps else 1) * (1 if get("pinned") else 0.9))


def optimum():
    """Every other setting has one best value, so only the layouts need listing."""
    best = {
        "dtype": "bf16",
        "backend": "ipex_traced",
        "allocator": "tcmalloc",
        "openmp": "intel",
        "kmp_affinity": "compact",
    }
    best |= {"numa_bind": True, "huge_pages": True}
    counts = SPACE.axes["instances_per_socket"].values
    return min(
        cost(SPACE.resolve(best | {"instances_per_socket": n, "smt": smt})) for n in counts for smt in (False, True)
    )
