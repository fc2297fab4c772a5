"""Reads what earlier formats stored.

Format 1 kept a study's records in system attributes, which the dashboard's Rename drops, and warnings as plain text.
Its built-in spaces were smaller, and it counted the variables that bound memory among those that tune the runtime.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tuner._core.warnings import WarningKind
from tuner._host.isa import LATER_LEVELS
from tuner._measure.job import Job
from tuner._space.catalog.memory import BUILT_IN_MALLOC
from tuner._space.catalog.openmp import SHARED_CPUS
from tuner._space.catalog.placement import ONE_CPU
from tuner._space.environment import SAFEGUARD_PATTERN, TUNABLES
from tuner._space.space import INHERITED, Axis, Space
from tuner._space.values import render

FORMAT = 2
_FORMAT_1_RECORDS = ("tune:identity", "tune:job", "tune:used", "tune:result")
_LATER_SETTINGS = ("flush_denormal", "fused_optimizer", "instances")
_LATER_FOR_SCRIPTS = ("backend", "channels_last", "loader_workers")
_LATER_VALUES = {
    "backend": ("packed", "compile", "openvino", "onnxruntime"),
    "isa": LATER_LEVELS,
    # Scripts had no dtype, and neither had CPUs without AVX-512.
    "dtype": ("bf16", "fp16"),
}
_LATER_REASONS = (BUILT_IN_MALLOC, SHARED_CPUS, ONE_CPU)


def records_of(user_attrs: dict[str, Any], system_attrs: dict[str, Any]) -> dict[str, Any]:
    return {key: system_attrs[key] for key in _FORMAT_1_RECORDS if key in system_attrs} | user_attrs


def upgraded(record: Any) -> Any:
    """A trial or a result in today's form. Optuna cannot change a finished trial, so this is done at each read."""
    if not isinstance(record, dict):
        return record
    record = {key: upgraded(value) for key, value in record.items()}
    if isinstance(record.get("warnings"), list):
        record["warnings"] = [
            {"kind": WarningKind.UNCLASSIFIED, "text": warning} if isinstance(warning, str) else warning
            for warning in record["warnings"]
        ]
    return record


def as_begun(space: Space, identity: dict[str, str] | None) -> Space:
    """A study that format 1 began keeps its built-in space, since Optuna cannot add a choice to a parameter."""
    if not identity:
        return space
    later = (*_LATER_SETTINGS, *(_LATER_FOR_SCRIPTS if space.context.hooked else ()))
    axes = {n: axis for n, axis in space.axes.items() if axis.explicit or n not in later or f"space {n}" in identity}
    # The space of an opaque command has no later setting that would show its age.
    is_old = len(axes) < len(space.axes) or not set(LATER_LEVELS).isdisjoint(space.context.hardware.isa_levels)
    for name, axis in axes.items():
        listed = identity.get(f"space {name}", "").split(",")
        if not axis.explicit:
            new = _LATER_VALUES.get(name, ()) if is_old else ()
            gone = [
                v for out in space.left_out if out.name == name and out.reason in _LATER_REASONS for v in out.values
            ]
            kept = [value for value in axis.values if value not in new or render(value) in listed]
            axes[name] = replace(axis, values=(*kept, *(value for value in gone if render(value) in listed)))
    baseline = {name: value for name, value in space.baseline.items() if name in axes or name not in space.axes}
    if f"space {INHERITED}" in identity and INHERITED not in axes:
        axes[INHERITED], baseline[INHERITED] = Axis(INHERITED, "settings", ("cleared",), fixed=True), "kept"
    return replace(space, axes=axes, baseline=baseline)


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
