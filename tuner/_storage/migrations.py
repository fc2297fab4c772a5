"""Reads what earlier formats stored.

Format 1 kept a study's records in system attributes, which the dashboard's Rename drops, and warnings as plain text.
Its built-in spaces were smaller.
"""

from dataclasses import replace
from typing import Any

from tuner._core.warnings import WarningKind
from tuner._space.space import Space

FORMAT = 2
_FORMAT_1_RECORDS = ("tune:identity", "tune:job", "tune:used", "tune:result")
_LATER_SETTINGS = ("flush_denormal", "fused_optimizer")
_LATER_FOR_SCRIPTS = ("backend", "channels_last", "loader_workers")
_LATER_BACKENDS = ("packed", "compile", "openvino", "onnxruntime")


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
    names = (*_LATER_SETTINGS, *(_LATER_FOR_SCRIPTS if space.context.hooked else ()))
    later = [name for name in names if name in space.axes and not space.axes[name].explicit]
    if not identity or any(f"space {name}" in identity for name in later):
        return space
    axes = {name: axis for name, axis in space.axes.items() if name not in later}
    if later and (backends := axes.get("backend")) and not backends.explicit:
        axes["backend"] = replace(backends, values=tuple(v for v in backends.values if v not in _LATER_BACKENDS))
    if (
        space.context.hooked
        and identity.get("space dtype") == "fp32"
        and "dtype" in axes
        and not axes["dtype"].explicit
    ):
        axes["dtype"] = replace(axes["dtype"], values=("fp32",))
    return replace(space, axes=axes, baseline={name: v for name, v in space.baseline.items() if name not in later})
