"""A resumed study keeps the built-in space and the variables that its identity lists."""

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from tuner._core.errors import InputError
from tuner._measure.job import Job
from tuner._space.catalog import CATALOG
from tuner._space.environment import SAFEGUARD_PATTERN, TUNABLES
from tuner._space.space import INHERITED, Axis, Space
from tuner._space.values import Value, render


def as_begun(space: Space, identity: dict[str, str] | None, named: Collection[str] = ()) -> Space:
    """Optuna cannot change a parameter's choices. Settings that the user has `named`, then or now, are left alone."""
    if not identity:
        return space
    axes = {}
    for name, axis in space.axes.items():
        if axis.explicit or name in named:
            axes[name] = axis
        elif f"space {name}" in identity:
            axes[name] = replace(axis, values=_listed_values(space, axis, identity[f"space {name}"].split(",")))
    baseline = {name: value for name, value in space.baseline.items() if name in axes or name not in space.axes}
    for name, setting in CATALOG.items():
        if setting.retired(space.context) and (listed := identity.get(f"space {name}")) and name not in axes:
            values = tuple(None if text == render(None) else setting.parse(text) for text in listed.split(","))
            values = tuple(sorted(values, key=lambda value: (value is not None, value != setting.default)))
            axes[name] = Axis(name, "settings", values, explicit=False, held=True)
            if f" {name}=" in f" {identity['baseline']}":
                baseline[name] = setting.default
    if f"space {INHERITED}" in identity and INHERITED not in axes:
        axes[INHERITED], baseline[INHERITED] = Axis(INHERITED, "settings", ("cleared",), fixed=True), "kept"
    return replace(space, axes=axes, baseline=baseline)


def _listed_values(space: Space, axis: Axis, listed: list[str]) -> tuple[Value, ...]:
    """Without those that can no longer run, so that the identity then differs."""
    values, setting = [value for value in axis.values if render(value) in listed], CATALOG[axis.name]
    for text in sorted(set(listed) - set(map(render, values))):
        with contextlib.suppress(InputError):
            if not setting.obstacle(value := setting.parse(text), space.context):
                values.append(value)
    return tuple(values) or axis.values


def inheriting_as_begun(job: Job, identity: dict[str, str] | None, environment: Mapping[str, str]) -> Job:
    """With those of the shell's safeguards that the study's identity names, in its order."""
    listed = (identity or {}).get("inherited variables", "")
    named = re.findall(r"(?:^| )(\w+)=", listed)
    known = {name: text for name, text in environment.items() if re.fullmatch(SAFEGUARD_PATTERN, name)} | job.inherited
    inherited = {name: known[name] for name in named if name in known} | job.inherited
    # Earlier releases counted all of glibc's tunables, and not only malloc's.
    if TUNABLES in environment and f"{TUNABLES}={environment[TUNABLES]}" in listed.split():
        inherited[TUNABLES] = environment[TUNABLES]
    return replace(job, inherited={name: inherited[name] for name in (*named, *inherited) if name in inherited})
