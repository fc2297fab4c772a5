"""Runs a command under an env file. It starts on every deployment, so it imports little."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from tuner._core.errors import TuneError
from tuner._core.linux import adopt_orphans, bind, bind_memory, die_with_parent, kill_descendants
from tuner._deploy.envfile import Deployment, hook_variables
from tuner._host.detect import detect
from tuner._host.libraries import find_libraries, prefix_of
from tuner._host.machine import Hardware
from tuner._space.catalog import CATALOG
from tuner._space.catalog.openmp import BINDING, SHARED_CPUS
from tuner._space.environment import overlay, preloads_in
from tuner._space.layout import place
from tuner._space.placeholders import check_filled, fill
from tuner._space.plan import Instance, LaunchPlan, instances_of, shared_environment
from tuner._space.values import render
from tuner._worker.bootstrap import SITE_FOLDER
from tuner._worker.options import EXPECTS_APPLY

_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_GRACE_SECONDS = 5.0
_UNBOUND = "memory binding is denied here: the CPUs are pinned, but memory is unbound."


class CannotStart(TuneError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"{program} cannot be started: {error.strerror}.")
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126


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
    plan, values = deployment.plan, placeholder_values(deployment)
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
    return _supervise(argv, instances, shared, warn)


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
        warn(_UNBOUND)
    # Python ignores these, and exec would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    sys.stderr.flush()
    try:
        os.execvpe(argv[0], argv, overlay(shared, instance.env))
    except OSError as error:
        raise CannotStart(argv[0], error) from error


def _supervise(
    argv: list[str], instances: Sequence[Instance], shared: dict[str, str], warn: Callable[[str], None]
) -> int:
    awaited = {*_FORWARDED, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def in_child() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    adopt_orphans()
    own_cpus, processes, bound = os.sched_getaffinity(0), [], True
    try:
        for index, instance in enumerate(instances):
            bound &= bind(instance.cpus, instance.numa_node)
            env, stdin = overlay(shared, instance.env), subprocess.DEVNULL if index else None
            # Its own session, so that a terminal's Ctrl-C reaches it once, through us.
            processes.append(subprocess.Popen(argv, env=env, stdin=stdin, start_new_session=True, preexec_fn=in_child))
            if instance.numa_node is not None:
                bind_memory(None)
        os.sched_setaffinity(0, own_cpus)
        if not bound:
            warn(_UNBOUND)
        return _wait({process.pid for process in processes}, awaited)
    except OSError as error:
        raise CannotStart(argv[0], error) from error
    finally:
        kill_descendants()


def _wait(running: set[int], awaited: set[signal.Signals]) -> int:
    """The code of the first instance that fails. The others are then told to stop, and given a moment to."""
    code, give_up, told = 0, None, False
    while running:
        received = (
            signal.sigwaitinfo(awaited)
            if give_up is None
            else signal.sigtimedwait(awaited, max(0, give_up - time.monotonic()))
        )
        if received is None:
            break
        if received.si_signo != signal.SIGCHLD:
            _send(running, received.si_signo)
            told = told or received.si_signo in (signal.SIGINT, signal.SIGTERM)
        while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in running:
                running.remove(ended[0])
                status = os.waitstatus_to_exitcode(ended[1])
                code = code or (128 - status if status < 0 else status)
        # After a forwarded request to stop, the sender decides how long they may take.
        if code and give_up is None and not told:
            _send(running, signal.SIGTERM)
            give_up = time.monotonic() + _GRACE_SECONDS
    return code


def _send(groups: set[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)
