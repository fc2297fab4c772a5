"""Narrows what was asked for to what can work here, keeping the reason for all that is left out."""

from collections.abc import Mapping

from tuner._core.errors import InputError
from tuner._space.catalog import CATALOG
from tuner._space.environment import is_cleared, is_tuning_variable, tuning_variables
from tuner._space.placeholders import check_filled, placeholders_in
from tuner._space.setting import Context
from tuner._space.space import INHERITED, INSTANCES, THREADS, Axis, LeftOut, Space, key_of
from tuner._space.spec import AUTO, Entry, SpaceSpec
from tuner._space.values import Settings, Value, render


def narrow(spec: SpaceSpec, context: Context, inherited: Mapping[str, str]) -> Space:
    axes: dict[str, Axis] = {}
    left_out: list[LeftOut] = []
    for name, entry in spec.entries.items():
        values = _expanded(name, entry, context)
        if entry.kind == "settings" and (reason := CATALOG[name].retired(context)):
            left_out += [LeftOut(name, tuple(values), reason)] if entry.explicit else []
            continue
        reasons = [(value, _reason_against(name, value, entry, spec, context)) for value in values]
        usable = tuple(value for value, reason in reasons if not reason)
        for reason in dict.fromkeys(reason for _, reason in reasons if reason):
            left_out.append(LeftOut(name, tuple(value for value, why in reasons if why == reason), reason))
        if usable:
            major = entry.explicit or CATALOG[name].major
            axes[name] = Axis(name, entry.kind, usable, entry.explicit and len(values) == 1, major, entry.explicit)
        elif entry.explicit and values:
            raise InputError(f"{name}={render(values[0])} cannot be used here: {reasons[0][1]}.")

    baseline = {name: _baseline_value(axis, context, inherited) for name, axis in axes.items()}
    if context.batch_size is not None:
        baseline.setdefault("batch_size", context.batch_size)
    for name, value in spec.baseline.items():
        built_in = name not in axes or axes[name].kind == "settings"
        if built_in and CATALOG[name].retired(context):
            continue
        if built_in and value != CATALOG[name].default and (obstacle := CATALOG[name].obstacle(value, context)):
            raise InputError(f"[baseline] {name}={render(value)} cannot be used here: {obstacle}.")
        baseline[name] = value
    # A space of nothing but the user's own knobs leaves the runtime as it is, in every trial.
    clears = any(
        is_tuning_variable(name) or (a.kind == "settings" and name != "batch_size") for name, a in axes.items()
    )
    if clears and tuning_variables(inherited).keys() - axes.keys():
        axes[INHERITED] = Axis(INHERITED, "settings", ("cleared",), fixed=True)
        baseline[INHERITED] = "kept"
    for name in inherited.keys() & axes.keys():
        if baseline[name] is None or (None in axes[name].values and not is_cleared(name)):
            raise InputError(f'{name} cannot be "unset" while this shell has it.\nRun "unset {name}" first.')
    _check_placeholders(axes, baseline, context)
    return Space(axes, Space(axes, baseline, context).resolve({}), context, clears, tuple(left_out))


def exactly(space: Space, choice: Settings) -> Settings:
    """Resolve values that the user named one by one, refusing any that would be dropped."""
    settings = space.resolve(choice)
    for name, value in choice.items():
        setting = space.setting(name)
        if setting and value != setting.default and (reason := setting.moot(settings)):
            raise InputError(f"{name}={render(value)} would have no effect: {reason}.")
    return settings


def recipe(space: Space) -> Settings | None:
    """ipexrun's default recipe, if the space holds it. For inference the model is also traced and frozen."""

    def first_listed(name: str, *values: Value) -> Value:
        listed = space.axes[name].values if name in space.axes and space.setting(name) else ()
        return next((value for value in values if value in listed), None)

    wanted: dict[str, tuple[Value, ...]] = {"openmp": ("intel",), "kmp_affinity": ("compact",), "kmp_blocktime": (1,)}
    if not space.context.command:
        wanted["backend"] = ("ipex",) if space.context.training else ("ipex_traced",)
    choice = {name: first_listed(name, *values) for name, values in wanted.items()}
    if None in choice.values():
        return None
    allocator = first_listed("allocator", "tcmalloc", "jemalloc") or space.start.get("allocator", "system")
    # What the user has fixed stays fixed here too.
    settings = space.try_resolve(space.start | choice | {"pinned": True, "allocator": allocator})
    return settings if settings and key_of(settings) != key_of(space.baseline) else None


def _expanded(name: str, entry: Entry, context: Context) -> list[Value]:
    auto = CATALOG[name].auto if entry.kind == "settings" else None
    values = [each for value in entry.values for each in (auto(context) if auto and value == AUTO else [value])]
    return list({(value is None, render(value)): value for value in values}.values())


def _reason_against(name: str, value: Value, entry: Entry, spec: SpaceSpec, context: Context) -> str | None:
    if entry.kind != "settings":
        is_cap = name == "ONEDNN_MAX_CPU_ISA" and render(value).lower() not in ("all", "default")
        return CATALOG["isa"].obstacle(value, context) if is_cap else None
    setting = CATALOG[name]
    if value in (setting.default, None) or (name, value, context.hardware.sockets) == (INSTANCES, 1, 1):
        return None
    written = set(setting.variables(value))
    if name in (INSTANCES, "instances", "pinned", "smt", "performance_cores_only", "numa_bind"):
        written.add("OMP_NUM_THREADS")
    if clash := [variable for variable in written if variable in spec.entries]:
        return f"[env] sets {clash[0]} itself"
    if name == THREADS and not entry.explicit and "MKL_NUM_THREADS" in spec.entries:
        return "[env] sets MKL_NUM_THREADS, which overrides it"
    return setting.obstacle(value, context) or (None if entry.explicit else setting.futile(value, context))


def _baseline_value(axis: Axis, context: Context, inherited: Mapping[str, str]) -> Value:
    if axis.kind == "args":
        return axis.values[0]
    if axis.kind == "env":
        text = inherited.get(axis.name)
        return next((value for value in axis.values if value is not None and render(value) == text), text)
    if axis.name == "batch_size":
        return context.batch_size if context.batch_size in axis.values else axis.values[0]
    if axis.name == INSTANCES and context.hardware.sockets == 1:
        return 1
    default = CATALOG[axis.name].default
    # A placeholder needs a value in the baseline too.
    in_command = axis.name in placeholders_in(context.command)
    return axis.values[0] if in_command and default not in set(axis.values) - {None} else default


def _check_placeholders(axes: Mapping[str, Axis], baseline: Settings, context: Context) -> None:
    always_set = [name for name, axis in axes.items() if None not in axis.values and baseline.get(name) is not None]
    check_filled(context.command, always_set, [*CATALOG, *axes], "List its values under [args] or with --set.")
    for axis in axes.values():
        if axis.kind == "args" and axis.name not in placeholders_in(context.command):
            raise InputError(
                f"[args] lists {axis.name}, but no command has {{{axis.name}}}, so it would change nothing."
            )
