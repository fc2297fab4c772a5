"""Reads space files and `--set` into a `SpaceSpec`: what was asked for, before any narrowing."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from tuner._core.errors import UPGRADE, InputError, unknown
from tuner._space.catalog import CATALOG
from tuner._space.environment import is_tuning_variable
from tuner._space.text import is_text, read_text
from tuner._space.values import Settings, Value, render

_FORMAT = 1
# No study could explore more, and the model's matrices grow with both.
_MAX_SETTINGS = 64
_MAX_VALUES = 1000
# The parser's memory grows with the square of a key's parts.
_MOST_KEY_PARTS = 50
_DEEP_KEY = re.compile(
    rf"""(?<![\w\\-])(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{_MOST_KEY_PARTS}}}"""
)
_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, beside it in a checkout.
_BUILT_IN = next(path for path in (_PACKAGE / "search_spaces", _PACKAGE.parent / "search_spaces") if path.is_dir())
AUTO = "auto"
# The text NAME=VALUE[,VALUE], or a name with its values.
Assignment = str | tuple[str, tuple[Value, ...]]

Kind = Literal["settings", "env", "args"]


@dataclass(frozen=True)
class Entry:
    kind: Kind
    values: tuple[Value, ...]
    # Listed by the user, not by a built-in space.
    explicit: bool = True


@dataclass(frozen=True)
class SpaceSpec:
    entries: dict[str, Entry] = field(default_factory=dict)
    baseline: Settings = field(default_factory=dict)


class _File(BaseModel):
    format: int = _FORMAT
    extends: str | None = None
    settings: dict[str, Any] = {}
    env: dict[str, Any] = {}
    args: dict[str, Any] = {}
    baseline: dict[str, Any] = {}


def built_in_space(name: str) -> SpaceSpec:
    spec = read_space(_BUILT_IN / f"{name}.toml")
    return SpaceSpec({name: replace(entry, explicit=False) for name, entry in spec.entries.items()})


def read_space(path: Path, children: tuple[Path, ...] = ()) -> SpaceSpec:
    try:
        if path.resolve() in children:
            raise InputError("it extends itself.")
        file = _validated(_read_toml(path))
        for name, values in (file.env | file.args | file.baseline).items():
            if not all(is_text(str(value)) for value in (values if isinstance(values, list) else [values])):
                raise InputError(f"the value of {name} is not UTF-8. Save the file as UTF-8.")
        parent = _parent(file.extends, path, children) if file.extends is not None else SpaceSpec()
        own: dict[str, Entry] = {}
        tables: dict[Kind, dict[str, Any]] = {"settings": file.settings, "env": file.env, "args": file.args}
        for kind, table in tables.items():
            for key, values in table.items():
                name, entry = _entry(kind, key, values)
                if name in own:
                    raise InputError(f"{name} is listed twice.")
                own[name] = entry
        entries, baseline = parent.entries | own, dict(parent.baseline)
        if not entries:
            raise InputError("it lists nothing to search.")
        if len(entries) > _MAX_SETTINGS:
            raise InputError(f"it has {len(entries)} settings; the limit is {_MAX_SETTINGS}.")
        for key, value in file.baseline.items():
            name, entry = _entry(*_lookup(key, entries), value)
            if len(entry.values) != 1 or (entry.kind, entry.values) == ("settings", (AUTO,)):
                raise InputError(f"[baseline] {key} must be one value.")
            baseline[name] = entry.values[0]
        return SpaceSpec(entries, baseline)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def with_overrides(spec: SpaceSpec, assignments: Iterable[Assignment], placeholders: Collection[str] = ()) -> SpaceSpec:
    """A name that is no setting may be one of the command's `placeholders`."""
    entries = dict(spec.entries)
    for assignment in assignments:
        key, given = _split(assignment) if isinstance(assignment, str) else assignment
        is_argument = key in placeholders and key not in entries and key not in CATALOG
        found: tuple[Kind, str] = ("args", key) if is_argument else _lookup(key, entries)
        kind, name = found
        if isinstance(given, str):
            listed = {render(value): value for value in entries[name].values} if name in entries else {}
            # A listed value may hold commas itself, as "dynamic,8" does.
            pieces = [given] if given in listed else [piece.strip() for piece in given.split(",")]
            given = tuple(listed.get(piece, piece) for piece in pieces)
        name, entries[name] = _entry(kind, name, list(given))
    return replace(spec, entries=entries)


def _split(assignment: str) -> tuple[str, str]:
    key, equals, text = assignment.partition("=")
    if not equals or not text:
        raise InputError(f"--set {assignment} needs the form NAME=VALUE[,VALUE].")
    return key.strip(), text


def only_named(spec: SpaceSpec) -> SpaceSpec:
    """Without the entries of built-in spaces."""
    return replace(spec, entries={name: entry for name, entry in spec.entries.items() if entry.explicit})


def _lookup(key: str, entries: Mapping[str, Entry]) -> tuple[Kind, str]:
    for name in (key, *(name for name in entries if name.lower() == key.lower() and entries[name].kind != "settings")):
        if name in entries:
            return entries[name].kind, name
    if _normalised(key) not in CATALOG:
        raise unknown("setting", key, [*CATALOG, *entries])
    return "settings", key


def _normalised(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _parent(name: str, path: Path, children: tuple[Path, ...]) -> SpaceSpec:
    built_in = sorted(file.stem for file in _BUILT_IN.glob("*.toml"))
    if name.strip().lower() in built_in:
        return built_in_space(name.strip().lower())
    if not name.lower().endswith(".toml"):
        raise unknown("space to extend", name, built_in)
    return read_space(path.parent / name, (*children, path.resolve()))


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if found := _DEEP_KEY.search(text):
        line = str(text.count("\n", 0, found.start()) + 1)
        raise InputError(f"line {line} has a key of more than {_MOST_KEY_PARTS} dotted parts.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        at = re.search(r"line (\d+)", str(error))
        line = "\n" + text.split("\n")[int(at[1]) - 1].strip()[:200] if at else ""
        raise InputError(f"it is not valid TOML: {error}.{line}") from error


def _validated(document: dict[str, Any]) -> _File:
    lowered = {key.lower(): value for key, value in document.items()}
    if len(lowered) < len(document):
        raise InputError("a section is there twice, in different letter case.")
    if isinstance(lowered.get("format"), int) and lowered["format"] > _FORMAT:
        raise InputError(f"it has format {lowered['format']}, and this tune reads up to {_FORMAT}. {UPGRADE}")
    for key in lowered:
        if key in CATALOG:
            raise InputError(f"{key} must stand under [settings].")
        if key not in _File.model_fields:
            raise unknown("key", key, _File.model_fields)
    try:
        return _File.model_validate(lowered)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['loc'][0]}: {problem['msg'].replace('dictionary', 'table')}.") from error


def _entry(kind: Kind, key: str, listed: Any) -> tuple[str, Entry]:
    # An argument called batch_size is that setting: its meaning matters to the objective.
    kind = "settings" if kind == "args" and key == "batch_size" else kind
    name = _checked_name(kind, key)
    values = listed if isinstance(listed, list) else [listed]
    try:
        if not 0 < len(values) <= _MAX_VALUES:
            raise InputError(f"it has {len(values)} values; give 1 to {_MAX_VALUES}.")
        parsed = [_value(kind, name, value) for value in values]
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return name, Entry(kind, tuple({(value is None, render(value)): value for value in parsed}.values()))


def _checked_name(kind: Kind, key: str) -> str:
    if kind == "settings":
        if _normalised(key) not in CATALOG:
            hint = "\nA variable goes under [env]." if key.isupper() else ""
            raise InputError(f"{unknown('setting', key, CATALOG)}{hint}")
        return _normalised(key)
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
        raise InputError(f"[{kind}] {key!r} is not a valid name: use letters, digits and underscores.")
    name = key.upper() if kind == "env" and is_tuning_variable(key.upper()) else key
    if name == "KMP_DUPLICATE_LIB_OK":
        raise InputError(f"{name} hides a clash of two OpenMP runtimes and can give wrong results; it is never set.")
    if name.startswith("TUNE_"):
        raise InputError(f"[{kind}] {name}: names that start with TUNE_ are tune's own.")
    return name


def _value(kind: Kind, name: str, value: Value) -> Value:
    if value is not None and (not isinstance(value, str | int | float) or "\0" in str(value)):
        raise InputError(f"{value!r} is not a string, number or boolean.")
    word = render(value).strip().lower()
    if kind == "settings":
        setting = CATALOG[name]
        if word == AUTO and setting.auto:
            return AUTO
        return setting.default if word in ("default", "unset") else setting.parse(value)
    if kind == "env" and word == "unset":
        return None
    # oneDNN takes a level that it does not know for no cap at all.
    return CATALOG["isa"].parse(value) if name == "ONEDNN_MAX_CPU_ISA" and word not in ("all", "default") else value
