"""The end of a Dockerfile, for an image of Debian or Ubuntu that already holds the program and its torch."""

import json
import shlex
from pathlib import Path

from tuner._core.errors import DISTRIBUTION
from tuner._deploy.deployment import command_of, deployment_of
from tuner._deploy.model_export import model_folders
from tuner._deploy.secret_variables import for_a_shell, variables_in
from tuner._host.libraries import LIBRARIES
from tuner._results.result import Result
from tuner._storage.files import study_folder

LAUNCHER = "/opt/tune/launch.sh"
# A Dockerfile cannot read which user it had, so the build stops before it would leave the image running as root.
_AS_ROOT = (
    "# Installing needs root. If the image runs as another user, build with: --build-arg RUN_AS=THAT_USER",
    "ARG RUN_AS=root",
    "RUN id -u > /tmp/user-before-tune",
    "USER root",
)
_AS_BEFORE = (
    "USER $RUN_AS",
    'RUN [ "$(id -u)" = "$(cat /tmp/user-before-tune)" ] || '
    '{ echo "Build with --build-arg RUN_AS=$(cat /tmp/user-before-tune)" >&2; exit 1; }',
)


def write(result: Result) -> str:
    plan, versions = result.plan, result.host.software.versions
    libraries = [LIBRARIES[kind] for kind in plan.preload]
    system = [library.package for library in libraries if library.installer == "apt"]
    system += ["g++", "python3-dev"] * plan.backend.compiles + ["numactl"] * plan.layout.bind_memory
    names = [library.package for library in libraries if library.installer == "pip"]
    names += [*plan.backend.packages, *["intel_extension_for_pytorch"] * plan.backend.needs_ipex]
    measured = versions | ({"intel_extension_for_pytorch": versions["ipex"]} if "ipex" in versions else {})
    # A version such as 2.8.0+cpu is not on PyPI.
    python = [f"{name}=={measured[name].partition('+')[0]}" if name in measured else name for name in names]
    lines = ["# Add this to the end of your Dockerfile, and build in the folder that holds studies/."]
    lines += deployment_of(result).comments()
    if installs := _installs(system, python):
        lines += [*_AS_ROOT, *installs, *_AS_BEFORE]
    if plan.changes_model and not plan.hooked:
        lines.append(f"# Your program calls tuner.apply, so install {DISTRIBUTION} in the image too.")
    folder = study_folder(result.filed_as)
    lines += [
        "# The launcher sets the variables and starts the instances" + ", and holds the hook." * plan.hooked,
        f"COPY {json.dumps([str(folder / 'launch.sh'), LAUNCHER])}",
    ]
    for name in (each.name for each in model_folders(result).values()):
        lines.append(f"COPY {json.dumps([str(folder / name), str(Path(LAUNCHER).with_name(name))])}")
    lines.append("# DataLoader workers and ranks need more than Docker's 64 MB of /dev/shm: docker run --shm-size 1g")
    command = ["/bin/sh", LAUNCHER, *command_of(result)]
    if secrets := variables_in(command):
        lines.append(
            f"# Give the container {', '.join(secrets)} from your secrets, as with: docker run --env {secrets[0]}"
        )
        command = ["/bin/sh", "-c", f"exec {for_a_shell(command)}"]
    lines += ["# The image's ENTRYPOINT stays, and must run its arguments, as tini and most scripts do."]
    return "\n".join([*lines, f"CMD {json.dumps(command)}", ""])


def _installs(system: list[str], python: list[str]) -> list[str]:
    apt = f"apt-get update && apt-get install --yes --no-install-recommends {shlex.join(system)}"
    pip = f"PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir {shlex.join(python)}"
    return [f"RUN {apt} && rm -rf /var/lib/apt/lists/*"] * bool(system) + [f"RUN {pip}"] * bool(python)
