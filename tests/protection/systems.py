"""One measurement of a command, on the kinds of system that users have."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY, environment

# In a process of its own, so that it can lose its rights first. Each command is one run, beside no other.
_RUNS = """
import json, math, os, sys
from tuner._core.failures import Failed
from tuner._host.detect import detect
from tuner._host.host import Host
from tuner._host.software import Software
from tuner._measure.job import Job
from tuner._measure.process.launch import Launch
from tuner._measure.scenarios import scenario_of
from tuner._space.plan import LaunchPlan

commands, fields, together = json.loads(sys.argv[1])
scenario = scenario_of(Job(fields.pop("mode", "wall"), "", os.getcwd(), command=("sh",), **fields))
host, protection, running = Host("here", detect(), Software("")), scenario.protection, []

def finish(launch):
    try:
        launch.wait(lambda: bool(launch.exits), lambda: math.inf)
        launch.close()
        print(launch.log(), *(f"warning: {each}" for each in protection.after_success()), sep="")
    except Failed as failed:
        protection.explain(failed, is_baseline=True)
        print("failed:", failed.failure.detail, *protection.take_warnings())

for index, command in enumerate(commands):
    running.append(Launch(scenario, host, LaunchPlan(), command, keeps="nothing" if index else "all"))
    while running and not (together and 0 < index < len(commands) - 1):
        finish(running.pop(0))
protection.close()
"""
_NO_RIGHTS = 'exec setpriv --bounding-set=-all --inh-caps=-all "$@"'
VIEW, NO_VIEW = "a user without rights", "no namespaces"


def without_rights(setup="true"):
    """`setup` may mount what it likes first."""
    shell = f'{setup}; exec setpriv --ambient-caps=-all --inh-caps=-all "$@"'
    return ("unshare", "--map-user=1000", "--map-group=1000", "--keep-caps", "--mount", "sh", "-ec", shell, "sh")


SYSTEMS = {
    "as it is": (),
    # The mount below the working folder is what a container's volume looks like.
    VIEW: without_rights("[ ! -d old ] || mount --bind old old"),
    NO_VIEW: ("unshare", "-Ur", "sh", "-ec", f"echo 0 > /proc/sys/user/max_user_namespaces; {_NO_RIGHTS}", "sh"),
}
needs_namespaces = pytest.mark.skipif(
    subprocess.run(["sh", "-c", "unshare -Urm setpriv true"], capture_output=True).returncode,
    reason="needs user namespaces and setpriv",
)
on_both = pytest.mark.parametrize("system", [VIEW, NO_VIEW])


def python(code, *arguments):
    return [sys.executable, "-c", code, *map(str, arguments)]


def begin(system, *commands, together=False, env=None, **fields):
    """A command that is text goes to a shell. With `together`, those after the first run at once."""
    listed = [["sh", "-ec", each] if isinstance(each, str) else each for each in commands]
    command = [*SYSTEMS.get(system, system), *python(_RUNS, json.dumps([listed, fields, together]))]
    variables = environment({"PYTHONPATH": os.fspath(REPOSITORY), **(env or {})})
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables)


def end(process):
    try:
        printed = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 0, printed
    return "\n".join(filter(None, printed.splitlines()))


def launched(system, *commands, **options):
    return end(begin(system, *commands, **options))
