"""The end of a Dockerfile, for an image of Debian or Ubuntu that already holds the program and its torch."""

import json
import shlex

from tuner._deploy.deployment import command_of, deployment_of
from tuner._deploy.secret_variables import for_a_shell, variables_in
from tuner._host.libraries import LIBRARIES
from tuner._results.result import Result
from tuner._storage.files import study_folder

LAUNCHER = "/opt/tune/launch.sh"


def write(result: Result) -> str:
    plan, versions = result.plan, result.host.software.versions
    libraries = [LIBRARIES[kind] for kind in plan.preload]
    system = [library.package for library in libraries if library.installer == "apt"]
    system += ["g++"] * plan.backend.compiles + ["numactl"] * plan.layout.bind_memory
    names = [library.package for library in libraries if library.installer == "pip"]
    names += [*plan.backend.packages, *["intel_extension_for_pytorch"] * plan.backend.needs_ipex]
    measured = versions | ({"intel_extension_for_pytorch": versions["ipex"]} if "ipex" in versions else {})
    # A version such as 2.8.0+cpu is not on PyPI.
    python = [f"{name}=={measured[name].partition('+')[0]}" if name in measured else name for name in names]
    lines = ["# Add this to the end of your Dockerfile, and build in the folder that holds studies/."]
    lines += deployment_of(result).comments()
    if system:
        install = f"apt-get install --yes --no-install-recommends {shlex.join(system)}"
        lines.append(f"RUN apt-get update && {install} && rm -rf /var/lib/apt/lists/*")
    if python:
        lines.append(f"RUN python3 -m pip install --no-cache-dir {shlex.join(python)}")
    if plan.changes_model and not plan.hooked:
        lines.append("# Your program calls tuner.apply, so install tune in the image too.")
    lines += [
        "# The launcher sets the variables and starts the instances" + ", and holds the hook." * plan.hooked,
        f"COPY {json.dumps([str(study_folder(result.study) / 'launch.sh'), LAUNCHER])}",
    ]
    command = command_of(result)
    if secrets := variables_in(command):
        lines += [
            f"# Give the container {', '.join(secrets)} from your secrets, as with: docker run --env {secrets[0]}",
            "ENTRYPOINT []",
            f"CMD {json.dumps(['/bin/sh', '-c', 'exec ' + for_a_shell(['/bin/sh', LAUNCHER, *command])])}",
        ]
    else:
        lines += [f"ENTRYPOINT {json.dumps(['/bin/sh', LAUNCHER])}", f"CMD {json.dumps(command)}"]
    return "\n".join([*lines, ""])
