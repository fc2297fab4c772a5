"""The env file: a launch plan as `KEY=value` lines that bash, docker, systemd and python-dotenv all read alike.

What cannot be written that way stands in `# tune.NAME: JSON` comments, which only tune reads.
"""

import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuner._core.errors import UPGRADE, InputError, unknown
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._deploy.env_lines import Lines, parse
from tuner._host.libraries import kind_of
from tuner._runtime.base.agreement import INT8_FOLDER
from tuner._runtime.base.folders import CONVERTED_MODELS
from tuner._runtime.base.tolerance import TOLERANCE
from tuner._runtime.options import HOLD_THREADS, HOOK, INT8_MODELS, SHARE_PORT, STATUS
from tuner._space.catalog import CATALOG
from tuner._space.environment import overlay, preloads_in
from tuner._space.layout import Layout
from tuner._space.plan import LaunchPlan, variables_of
from tuner._space.text import read_text
from tuner._space.values import Parser, Value, as_number, count, render, switch

FORMAT = 1
# The folders that are looked for beside the file, if they are not where these variables say.
MODEL_FOLDERS = {INT8_MODELS: INT8_FOLDER, CONVERTED_MODELS: "models"}
_ARGUMENT = "TUNE_ARG_"
_INSTANCES = "TUNE_INSTANCES_PER_SOCKET"
_IN_ALL = "TUNE_INSTANCES_IN_ALL"
_LAYOUT_SWITCHES = {
    "TUNE_PINNED": "pinned",
    "TUNE_SMT": "smt",
    "TUNE_PERFORMANCE_CORES_ONLY": "performance_only",
    "TUNE_NUMA_BIND": "bind_memory",
}
_PLAN_SWITCHES = {"TUNE_CLEAR_INHERITED": "clears_inherited", "TUNE_DATA_PARALLEL": "data_parallel"}
_PARSERS = {s.variable: s.parse for s in CATALOG.values() if s.variable and s.variable.startswith("TUNE_")}
_PARSERS |= {SHARE_PORT: switch, HOLD_THREADS: switch}
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_ISA = "ONEDNN_MAX_CPU_ISA"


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
    def launcher_variables(self) -> dict[str, str]:
        plan, layout = self.plan, self.plan.layout
        variables = {_INSTANCES: str(layout.instances_per_socket)} if layout.instances_per_socket else {}
        if layout.instances != _as_measured(layout.instances_per_socket, self.record):
            variables[_IN_ALL] = str(layout.instances)
        variables |= {name: "true" for name, attribute in _LAYOUT_SWITCHES.items() if getattr(layout, attribute)}
        variables |= {name: "true" for name, attribute in _PLAN_SWITCHES.items() if getattr(plan, attribute)}
        return variables | {_ARGUMENT + name: value for name, value in plan.placeholders.items()}

    @property
    def unportable(self) -> dict[str, str]:
        everything = self.variables | self.launcher_variables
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


def _as_measured(per_socket: int | None, record: dict[str, Any]) -> int | None:
    sockets = str(record.get("host", {}).get("sockets"))
    return per_socket * int(sockets) if per_socket and re.fullmatch("[0-9]{1,4}", sockets) else None


def write(deployment: Deployment) -> str:
    exact = deployment.unportable
    variables = {"TUNE_FORMAT": str(FORMAT)} | deployment.variables | deployment.launcher_variables
    lines = [*deployment.comments(), *(f"{name}={value}" for name, value in variables.items() if name not in exact)]
    if exact:
        lines += ["# These values cannot be written portably. Only tune run and the sh format apply them:"]
        lines += [f"# tune.exact: {json.dumps(exact)}"]
    return "\n".join([*lines, f"# tune.record: {json.dumps(deployment.record, separators=(',', ':'))}", ""])


def read(path: Path) -> Deployment:
    try:
        deployment = _deployment(parse(read_text(path)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    env = dict(deployment.plan.env)
    for variable, name in MODEL_FOLDERS.items():
        beside = path.absolute().parent / name
        if variable in env and not os.path.isdir(env[variable]) and os.path.isdir(beside):
            env[variable] = str(beside)
    return replace(deployment, plan=replace(deployment.plan, env=env))


def _check_runtime_variables(lines: Lines) -> None:
    """The runtimes would pass over a value that they cannot read."""
    env = lines.variables
    for name in _THREAD_COUNTS:
        if not re.fullmatch("[0-9,]*", env.get(name, "")):
            raise lines.error(name, f"{env[name]!r} is not a whole number.")
    try:
        if env.get(_ISA, "").lower() not in ("", "all", "default"):
            CATALOG["isa"].parse(env[_ISA])
    except InputError as error:
        raise lines.error(_ISA, error) from error
    argument = f"{_ARGUMENT}threads_per_instance"
    if argument in env and env.get("OMP_NUM_THREADS", env[argument]) != env[argument]:
        raise lines.error(
            argument, f"it is {env[argument]}, but OMP_NUM_THREADS is {env['OMP_NUM_THREADS']}. Edit both."
        )


def _deployment(lines: Lines) -> Deployment:
    env, record = dict(lines.variables), lines.record

    def take(name: str, parse: Parser) -> Value:
        try:
            return parse(env.pop(name)) if name in env else None
        except InputError as error:
            raise lines.error(name, error) from error

    if (version := int(take("TUNE_FORMAT", count(1)) or FORMAT)) > FORMAT:
        raise InputError(f"it has format {version}, and this tune reads up to {FORMAT}.\n{UPGRADE}")
    _check_runtime_variables(lines)
    per_socket = int(take(_INSTANCES, count(1)) or 0) or None
    in_all = int(take(_IN_ALL, count(1)) or 0) or _as_measured(per_socket, record)
    switches = {attribute: bool(take(name, switch)) for name, attribute in _LAYOUT_SWITCHES.items()}
    layout = Layout()
    if per_socket or in_all or any(switches.values()):
        if "TUNE_PINNED" in lines.variables and not switches["pinned"]:
            needs = [name for name, attribute in _LAYOUT_SWITCHES.items() if switches[attribute]]
            other = next(name for name in (*needs, _INSTANCES, _IN_ALL) if name in lines.variables)
            raise lines.error("TUNE_PINNED", f"it is false, but {other} needs pinning. Take that line out too.")
        threads = int(take("OMP_NUM_THREADS", count(1)) or 0) or None
        env |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        layout = Layout(per_socket, threads, **switches | {"pinned": True}, instances=in_all)
    flags = {attribute: bool(take(name, switch)) for name, attribute in _PLAN_SWITCHES.items()}
    placeholders = {name.removeprefix(_ARGUMENT): env.pop(name) for name in list(env) if name.startswith(_ARGUMENT)}
    if hook := env.pop(HOOK, None):
        own_path = ":".join(entry for entry in env.pop("PYTHONPATH", "").split(":") if entry not in (hook, ""))
        env |= {"PYTHONPATH": own_path} if own_path else {}
    if TOLERANCE in env and ((allowed := as_number(env[TOLERANCE])) is None or not allowed >= 0):
        raise lines.error(TOLERANCE, f"{env[TOLERANCE]!r} is not a number of at least 0, such as 0.05.")
    for name in [name for name in env if name.startswith("TUNE_") and name not in (TOLERANCE, STATUS, *MODEL_FOLDERS)]:
        if name not in _PARSERS:
            known = [_INSTANCES, _IN_ALL, HOOK, STATUS, *_LAYOUT_SWITCHES, *_PLAN_SWITCHES, *_PARSERS]
            raise InputError(f"line {lines.numbers[name]}: {unknown('variable', name, known)}")
        env[name] = render(take(name, _PARSERS[name]))
    preloads = preloads_in(env)
    libraries = {kind: path for path in preloads if (kind := kind_of(path))}
    env.pop("LD_PRELOAD", None)
    if others := [path for path in preloads if not kind_of(path)]:
        env["LD_PRELOAD"] = ":".join(others)
    plan = LaunchPlan(layout, env, tuple(libraries), placeholders, flags["clears_inherited"], flags["data_parallel"])
    return Deployment(replace(plan, hooked=bool(hook)), libraries, record, hook=hook or None)
