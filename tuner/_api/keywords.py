"""Checks the keywords of `tuner.tune`, as click checks the command line's options."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tuner._api.options import DEFAULT_STORAGE, SAMPLERS, StudyOptions
from tuner._core.errors import InputError, unknown
from tuner._space.spec import Assignment

_DECLARED = {name: declared for name, _, declared in StudyOptions.declared()}


def study_options(keywords: Mapping[str, Any]) -> StudyOptions:
    given = {name: _converted(name, value) for name, value in keywords.items() if value is not None}
    given["assignments"] = given.pop("settings", ())
    given.setdefault("storage", os.environ.get("TUNE_STORAGE") or DEFAULT_STORAGE)
    try:
        options = TypeAdapter(StudyOptions).validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = "settings" if problem["loc"][0] == "assignments" else problem["loc"][0]
        raise InputError(f"{name}: {problem['msg']}.") from None
    for name, declared in _DECLARED.items():
        if (value := getattr(options, name)) is None:
            continue
        if declared.least == 0 and not value >= 0:
            raise InputError(f"{name} must be at least 0, not {value}.")
        if (declared.least or declared.quantity) and not value > 0:
            raise InputError(f"{name} must be above 0, not {value}.")
        if declared.is_folder and not value.is_dir():
            raise InputError(f"{name}: {value} is not a folder.")
    return options


def _converted(name: str, value: Any) -> Any:
    if name == "command":
        if isinstance(value, str):
            raise InputError("command is a list of arguments, such as ['python', 'train.py']: no shell is involved.")
        return tuple(map(str, value))
    if name == "header" and isinstance(value, str | Mapping):
        return (value,) if isinstance(value, str) else tuple(f"{key}: {text}" for key, text in value.items())
    if name == "samples_per_step":
        return str(value)
    if name == "settings":
        return _assignments(value)
    declared = _DECLARED[name]
    if declared.quantity and isinstance(value, str):
        return declared.quantity.parse(value)
    if name == "sampler" and not isinstance(value, str):
        from optuna.samplers import BaseSampler

        if not isinstance(value, BaseSampler):
            raise InputError(f"sampler is one of {', '.join(SAMPLERS)}, or an Optuna sampler, not {value!r}.")
    elif declared.choices:
        if str(value).lower() not in declared.choices:
            raise unknown(name, value, declared.choices)
        return str(value).lower()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _assignments(settings: Any) -> tuple[Assignment, ...]:
    if not isinstance(settings, Mapping):
        raise InputError("settings is a dict, such as {'dtype': ['fp32', 'bf16']}.")
    return tuple(
        f"{name}={given}"
        if isinstance(given, str)
        else (name, tuple(given) if isinstance(given, Iterable) else (given,))
        for name, given in settings.items()
    )
