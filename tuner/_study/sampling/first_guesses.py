"""What an engineer would try first, each step on top of the best so far. A short study has time for little else."""

from collections.abc import Callable, Iterator

from tuner._host.isa import lacks_bf16
from tuner._space.catalog.model import backend_in
from tuner._space.space import INSTANCES, THREADS, Space
from tuner._space.values import Settings, Value, as_number

# Each is the first of its values that is still searched. None of them takes long to prepare.
_Wanted = dict[str, tuple[Value, ...]]
_EXACT: _Wanted = {
    "backend": ("packed",),
    "channels_last": (True,),
    "fused_optimizer": (True,),
    "flush_denormal": (True,),
    "skip_padding": (True,),
    "allocator": ("tcmalloc", "jemalloc", "glibc_tuned"),
}
MODEL_SWITCHES = ("channels_last", "fused_optimizer", "flush_denormal", "skip_padding")
_OF_THE_MODEL: _Wanted = dict.fromkeys(MODEL_SWITCHES, (True,))
_LOSSY: _Wanted = {"dtype": ("bf16",)}
_UNPACKED: _Wanted = {"backend": ("eager",)}
_LOCAL_MEMORY: _Wanted = {"numa_bind": (True,)}
_HOST: _Wanted = {"openmp": ("intel",), "kmp_affinity": ("compact",), "huge_pages": (True,)}
_FAST_MATH: _Wanted = {"onednn_fpmath": ("bf16",), "ideep_cache": (1024,)}
# Of the instance counts, this many are tried before the model of the search takes over.
_LAYOUTS = 3
# The products of a model with fewer weights take less time than waking a second thread does.
_TINY_MODEL = 100_000


def _choice(space: Space, wanted: _Wanted) -> Settings:
    searched = {
        axis.name: set(axis.values) - set(axis.ruled_out) for axis in space.searched if space.setting(axis.name)
    }
    return {
        name: value for name, values in wanted.items() for value in reversed(values) if value in searched.get(name, ())
    }


def _listed(space: Space, name: str) -> list[Value]:
    return [value for axis in space.searched if axis.name == name and space.setting(name) for value in axis.values]


def for_the_model(space: Space, backend: Value, dtype: Value) -> Settings | None:
    """The start with this backend and dtype, and with the model's other settings that usually pay."""
    named = {name: value for name, value in (("backend", backend), ("dtype", dtype)) if value is not None}
    return space.try_resolve(space.start | _choice(space, _OF_THE_MODEL) | named)


def _with_an_allocator(space: Space, settings: Settings) -> Settings | None:
    wanted = ("glibc_tuned",) if backend_in(settings).needs_system_malloc else _EXACT["allocator"]
    return space.try_resolve(settings | _choice(space, {"allocator": wanted}))


def _with_good_threads(space: Space, settings: Settings) -> Settings:
    """All the cores where the program sets a count of its own, and one for a tiny model."""
    counts = sorted(filter(None, _listed(space, THREADS)), key=lambda count: as_number(count) or 0)
    weights = space.survey.weights if space.survey else None
    is_tiny = weights is not None and 0 < weights < _TINY_MODEL
    if not counts or not (is_tiny or space.own_threads) or settings.get(THREADS):
        return settings
    count = counts[0] if is_tiny else counts[-1]
    return settings if count == space.own_threads else space.vary(settings, THREADS, count) or settings


def _usual(space: Space, leader: Settings) -> Iterator[Settings | None]:
    """What screening found best, and then the allocator alone; or else the usual advice, with bf16 and without."""
    leader = _with_good_threads(space, leader)
    if space.advice is not None:
        of_the_model = (space.changes(each) for each in (*space.advice, space.start))
        yield from (_with_an_allocator(space, leader | each) for each in of_the_model)
        return
    is_unpackable = lacks_bf16(space.context.hardware.isa_levels) and _choice(space, _LOSSY)
    for wanted in (_EXACT | _LOSSY | (_UNPACKED if is_unpackable else {}), _EXACT):
        choice = _choice(space, wanted)
        yield space.try_resolve(leader | choice) if choice else None


def _layouts(space: Space, leader: Settings) -> Iterator[Settings | None]:
    counts = sorted(filter(None, _listed(space, INSTANCES)), key=lambda count: as_number(count) or 0)
    for part in range(_LAYOUTS) if counts else ():
        varied = space.vary(leader, INSTANCES, counts[(2 * part + 1) * len(counts) // (2 * _LAYOUTS)])
        if varied and space.instances(varied) != space.instances(leader):
            yield space.try_resolve(varied | _choice(space, _LOCAL_MEMORY))


def _backends(space: Space, leader: Settings) -> Iterator[Settings | None]:
    """No model can guess how an unscreened backend does. Those that are likely to win, and quick, go first."""

    def place(name: Value) -> tuple[bool, ...]:
        backend = backend_in({"backend": name})
        lacks_dtype = leader.get("dtype", "fp32") not in backend.dtypes
        return lacks_dtype, backend.compiles, not backend.own_runtime, not backend.needs_ipex, not backend.captures

    advised = leader | _choice(space, dict.fromkeys(("channels_last", "fused_optimizer"), (True,)))
    for name in sorted(_listed(space, "backend"), key=place):
        backend, choice = backend_in({"backend": name}), advised | {"backend": name}
        if choice.get("dtype", "fp32") not in backend.dtypes:
            choice |= _choice(space, {"dtype": ("fp32",)})
        if backend.needs_system_malloc:
            choice |= _choice(space, {"allocator": ("glibc_tuned", "system")})
        is_screened = any(settings.get("backend") == name for settings, _ in space.screened)
        if name != leader.get("backend") and (space.axes["backend"].explicit or not is_screened):
            yield space.try_resolve(choice)


def _host(space: Space, leader: Settings) -> Iterator[Settings | None]:
    yield space.try_resolve(leader | _choice(space, _HOST))


def _fast_math(space: Space, leader: Settings) -> Iterator[Settings | None]:
    """It acts on torch's own fp32 kernels, so screening, which has no new process, cannot try it.

    On AMX, bf16 as the dtype gives more, so there it is left to the search.
    """
    if "ADVANCED_SIMD" in space.context.hardware.isa_levels and (choice := _choice(space, _FAST_MATH)):
        yield _with_an_allocator(space, space.start | choice)


def needed_trials(space: Space) -> int:
    """After screening: the baseline, the best screened settings or else the allocator alone, and the layouts."""
    return 1 + max(1, len(space.advice or ())) + len(list(filter(None, _layouts(space, space.start))))


GUESSES: tuple[Callable[[Space, Settings], Iterator[Settings | None]], ...] = (
    _usual,
    _layouts,
    _fast_math,
    _backends,
    _host,
)
