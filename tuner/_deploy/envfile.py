"""The env file: a launch plan as `KEY=value` lines that bash, docker, systemd and python-dotenv all read alike.

What cannot be written that way stands in `# tune.NAME: JSON` comments, which only tune reads.
"""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuner._core.errors import InputError, unknown
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.libraries import kind_of
from tuner._space.catalog import CATALOG
from tuner._space.environment import overlay, preloads_in
from tuner._space.layout import Layout
from tuner._space.plan import LaunchPlan, variables_of
from tuner._space.text import is_text, read_text
from tuner._space.values import Parser, Value, as_number, count, render, switch
from tuner._worker.options import HOOK, TOLERANCE

FORMAT = 1
_ARGUMENT = "TUNE_ARG_"
_INSTANCES = "TUNE_INSTANCES_PER_SOCKET"
_LAYOUT_SWITCHES = {
    "TUNE_PINNED": "pinned",
    "TUNE_SMT": "smt",
    "TUNE_PERFORMANCE_CORES_ONLY": "performance_only",
    "TUNE_NUMA_BIND": "bind_memory",
}
_PLAN_SWITCHES = {"TUNE_CLEAR_INHERITED": "clears_inherited", "TUNE_DATA_PARALLEL": "data_parallel"}
_MODEL_SETTINGS = {s.variable: s for s in CATALOG.values() if s.variable and s.variable.startswith("TUNE_")}
_LINE = re.compile(
    r"""(?:export\s+)?(?P<name>[A-Za-z_]\w*)\s*=(?:\s*'(?P<single>[^']*)'|\s*"(?P<double>(?:[^"\\]|\\.)*)"|(?!\s*['"])(?P<bare>.*?))"""
    r"(?:\s+#.*)?"
)


@dataclass(frozen=True)
class Deployment:
    plan: LaunchPlan
    # Where the preloaded libraries were when it was measured.
    libraries: dict[str, str] = field(default_factory=dict)
    # The study, hardware, versions, gain, workload and baseline: what `tune verify` needs.
    record: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # Where the start-up hook is, if the plan needs it.
    hook: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        return overlay(variables_of(self.plan, self.libraries), hook_variables(self.hook) if self.hook else {})

    @property
    def unportable(self) -> dict[str, str]:
        everything = self.variables | launcher_variables(self.plan)
        return {
            name: value for name, value in everything.items() if not re.fullmatch(r"[\w,.:=/+@%-]*", value, re.ASCII)
        }

    def warnings(self) -> list[StudyWarning]:
        return [
            StudyWarning(
                WarningKind.UNPORTABLE,
                f"{name} cannot be written portably in an env file; only tune run and the sh format apply it.",
            )
            for name in self.unportable
        ]

    def comments(self) -> list[str]:
        # systemd continues a comment that ends in a backslash.
        return ["# " + "".join(c if c.isprintable() else " " for c in note).rstrip("\\ ") for note in self.notes]


def hook_variables(place: str) -> dict[str, str]:
    return {HOOK: place, "PYTHONPATH": place}


def launcher_variables(plan: LaunchPlan) -> dict[str, str]:
    layout = plan.layout
    variables = {_INSTANCES: str(layout.instances_per_socket)} if layout.instances_per_socket else {}
    variables |= {name: "true" for name, attribute in _LAYOUT_SWITCHES.items() if getattr(layout, attribute)}
    variables |= {name: "true" for name, attribute in _PLAN_SWITCHES.items() if getattr(plan, attribute)}
    return variables | {_ARGUMENT + name: value for name, value in plan.placeholders.items()}


def write(deployment: Deployment) -> str:
    exact = deployment.unportable
    variables = {"TUNE_FORMAT": str(FORMAT)} | deployment.variables | launcher_variables(deployment.plan)
    lines = [*deployment.comments(), *(f"{name}={value}" for name, value in variables.items() if name not in exact)]
    if exact:
        lines += ["# These values cannot be written portably. Only tune run and the sh format apply them:"]
        lines += [f"# tune.exact: {json.dumps(exact)}"]
    return "\n".join([*lines, f"# tune.record: {json.dumps(deployment.record, separators=(',', ':'))}", ""])


def read(path: Path) -> Deployment:
    try:
        variables, comments = _parse(read_text(path))
        return _deployment(comments.get("exact", {}) | variables, comments.get("record", {}))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _parse(text: str) -> tuple[dict[str, str], dict[str, dict[str, Any]]]:
    variables, comments = {}, {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if comment := re.fullmatch(r"#\s*tune\.(exact|record):(.*)", line):
            try:
                comments[comment[1]] = dict(json.loads(comment[2]))
            except (ValueError, TypeError) as error:
                raise InputError(f"line {number}, tune.{comment[1]}, is damaged. Export the file again.") from error
        elif line and not line.startswith("#"):
            found = _LINE.fullmatch(line)
            if not found or "\0" in line:
                raise InputError(f"line {number} is not NAME=value: {line[:80]!r}")
            if not is_text(found["single"] or found["double"] or found["bare"] or ""):
                raise InputError(f"line {number} is not UTF-8. Save the file as UTF-8.")
            quoted = found["single"] if found["double"] is None else re.sub(r'\\([\\"$`])', r"\1", found["double"])
            variables[found["name"]] = found["bare"].strip() if quoted is None else quoted
    return variables, comments


def _deployment(variables: dict[str, Any], record: dict[str, Any]) -> Deployment:
    env = {name: str(value) for name, value in variables.items()}

    def take(name: str, parse: Parser) -> Value:
        try:
            return parse(env.pop(name)) if name in env else None
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    if (version := int(take("TUNE_FORMAT", count(1)) or FORMAT)) > FORMAT:
        raise InputError(f"it has format {version}, and this tune reads up to {FORMAT}.\nUpgrade tune.")
    instances = int(take(_INSTANCES, count(1)) or 0) or None
    switches = {attribute: bool(take(name, switch)) for name, attribute in _LAYOUT_SWITCHES.items()}
    layout = Layout()
    if instances or any(switches.values()):
        threads = int(take("OMP_NUM_THREADS", count(1)) or 0) or None
        env |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        layout = Layout(instances, threads, **switches | {"pinned": True})
    flags = {attribute: bool(take(name, switch)) for name, attribute in _PLAN_SWITCHES.items()}
    placeholders = {name.removeprefix(_ARGUMENT): env.pop(name) for name in list(env) if name.startswith(_ARGUMENT)}
    if hook := env.pop(HOOK, None):
        own_path = ":".join(entry for entry in env.pop("PYTHONPATH", "").split(":") if entry not in (hook, ""))
        env |= {"PYTHONPATH": own_path} if own_path else {}
    if TOLERANCE in env and not (as_number(env[TOLERANCE]) or 0) > 0:
        raise InputError(f"{TOLERANCE}: {env[TOLERANCE]!r} is not a positive number such as 0.05.")
    for name in [name for name in env if name.startswith("TUNE_") and name != TOLERANCE]:
        if name not in _MODEL_SETTINGS:
            raise unknown("variable", name, [_INSTANCES, HOOK, *_LAYOUT_SWITCHES, *_PLAN_SWITCHES, *_MODEL_SETTINGS])
        env[name] = render(take(name, _MODEL_SETTINGS[name].parse))
    preloads = preloads_in(env)
    libraries = {kind: path for path in preloads if (kind := kind_of(path))}
    env.pop("LD_PRELOAD", None)
    if others := [path for path in preloads if not kind_of(path)]:
        env["LD_PRELOAD"] = ":".join(others)
    plan = LaunchPlan(layout, env, tuple(libraries), placeholders, flags["clears_inherited"], flags["data_parallel"])
    return Deployment(replace(plan, hooked=bool(hook)), libraries, record, hook=hook or None)
