"""Runs a command under an env file. It starts on every deployment, so it imports little."""

import itertools
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from tuner._deploy.envfile import Deployment, hook_variables
from tuner._deploy.instances import UNBOUND, CannotStart, supervise
from tuner._host.detect import detect
from tuner._host.libraries import find_libraries, prefix_of
from tuner._host.machine import Hardware
from tuner._runtime import SITE_FOLDER
from tuner._runtime.base.linux import bind
from tuner._runtime.options import EXPECTS_APPLY
from tuner._space.catalog import CATALOG
from tuner._space.catalog.openmp import BINDING, SHARED_CPUS
from tuner._space.environment import overlay, preloads_in
from tuner._space.layout import place
from tuner._space.placeholders import check_filled, fill
from tuner._space.plan import Instance, LaunchPlan, instances_of, shared_environment
from tuner._space.values import render


def libraries_here(deployment: Deployment, program: str) -> dict[str, str]:
    """The measured files where this host has them, or else its own."""
    present = {kind: path for kind, path in deployment.libraries.items() if os.path.isfile(path)}
    return present if len(present) == len(deployment.libraries) else find_libraries(prefix_of(program)) | present


def placeholder_values(deployment: Deployment) -> dict[str, str]:
    """Any setting can fill a placeholder. An edited variable wins over the record."""
    values = {name: render(value) for name, value in deployment.record.get("settings", {}).items() if value is not None}
    env = deployment.plan.env
    values |= {setting.name: env[setting.variable] for setting in CATALOG.values() if setting.variable in env}
    return values | {name: env[name] for name in values if name in env} | deployment.plan.placeholders


def run(deployment: Deployment, command: Sequence[str], warn: Callable[[str], None]) -> int:
    plan = replace(deployment.plan, env=_for_the_system(deployment.plan.env))
    values = _for_the_system(placeholder_values(deployment))
    if deployment == Deployment(LaunchPlan()):
        warn("the env file sets nothing.")
    check_filled(command, values, CATALOG, "The env file has no value for it.")
    argv, hardware = fill(command, values), detect()
    if plan.layout.pinned and plan.layout.threads is None:
        plan = replace(plan, env=plan.env | {"OMP_NUM_THREADS": str(len(place(plan.layout, hardware)[0].cpus))})
    if plan.hooked:
        plan = replace(plan, env=overlay(plan.env, hook_variables(SITE_FOLDER)))
        if _ignores_pythonpath(argv):
            warn("the model runs unchanged, since Python's -I, -E and -S keep the hook from starting.")
    elif plan.changes_model:
        plan = replace(plan, env=overlay(plan.env, {EXPECTS_APPLY: "true", "PYTHONPATH": SITE_FOLDER}))
    if hardware.is_shared and (binding := sorted(plan.env.keys() & BINDING)):
        warn(f"{' '.join(binding)} is left out: {SHARED_CPUS}.")
        plan = replace(plan, env={name: text for name, text in plan.env.items() if name not in binding})
    instances = instances_of(plan, hardware, libraries_here(deployment, argv[0]))
    for doubt in _doubts(deployment, hardware, len(instances)):
        warn(doubt)
    shared = shared_environment(plan, os.environ)
    if len(instances) == 1:
        _become(argv, instances[0], shared, warn)
    return supervise(argv, instances, shared, warn)


def _for_the_system(values: dict[str, str]) -> dict[str, str]:
    """The program gets them in UTF-8, as from launch.sh, whatever the locale."""
    return {name: os.fsdecode(text.encode(errors="surrogateescape")) for name, text in values.items()}


def _doubts(deployment: Deployment, hardware: Hardware, instances: int) -> Iterator[str]:
    """How this launch is not the one that was measured."""
    if (model := deployment.record.get("host", {}).get("CPU model", hardware.model)) != hardware.model:
        yield f"these settings were measured on {model}, and this is {hardware.model}."
    if instances < (measured := deployment.plan.layout.instances or 0):
        yield f"only {instances} of the {measured} measured instances fit here."
    for path in preloads_in(deployment.plan.env):
        if os.sep in path and not os.path.exists(path):
            yield f"LD_PRELOAD names {path}, which does not exist, so the program runs without it."


def _ignores_pythonpath(argv: list[str]) -> bool:
    flags = itertools.takewhile(lambda word: re.fullmatch("-[bBdEIOPqsSuv]+", word), argv[1:])
    return os.path.basename(argv[0]).startswith("python") and bool(set("".join(flags)) & set("IES"))


def _become(argv: list[str], instance: Instance, shared: dict[str, str], warn: Callable[[str], None]) -> NoReturn:
    if not bind(instance.cpus, instance.numa_node):
        warn(UNBOUND)
    # Python ignores these, and exec would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    sys.stderr.flush()
    try:
        os.execvpe(argv[0], argv, overlay(shared, instance.env))
    except OSError as error:
        raise CannotStart(argv[0], error) from error
