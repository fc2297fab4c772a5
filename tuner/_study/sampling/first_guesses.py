"""What an engineer would try first. A short study may have time for little else."""

from collections.abc import Iterator

from tuner._space.space import Space
from tuner._space.values import Settings, Value

# Each is the first of its values that is still searched. None of them takes long to prepare.
_EXACT: dict[str, tuple[Value, ...]] = {
    "backend": ("packed",),
    "channels_last": (True,),
    "fused_optimizer": (True,),
    "flush_denormal": (True,),
    "allocator": ("tcmalloc", "jemalloc", "glibc_tuned"),
}
_LOSSY: dict[str, tuple[Value, ...]] = {"dtype": ("bf16",)}


def first_guesses(space: Space) -> Iterator[Settings | None]:
    """With bf16 and without, since the best fp32 settings are always reported."""
    searched = {
        axis.name: set(axis.values) - set(axis.ruled_out) for axis in space.searched if space.setting(axis.name)
    }
    for wanted in (_EXACT | _LOSSY, _EXACT):
        choice = {
            name: value
            for name, values in wanted.items()
            for value in reversed(values)
            if value in searched.get(name, ())
        }
        yield space.try_resolve(space.start | choice) if choice else None
