"""A service unit."""

import getpass
import os
import re
import shutil

from tuner._deploy.deployment import deployment_of, through_launcher
from tuner._deploy.secret_variables import variables_in, written
from tuner._results.result import Result
from tuner._space.environment import tuning_variables
from tuner._storage.files import study_folder

_SECRETS_FILE = "/etc/tuned-secrets.env"


def _quoted(text: str) -> str:
    """systemd expands % everywhere."""
    escaped = re.sub(r'[\\"]', r"\\\g<0>", text).replace("%", "%%")
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda found: f"\\x{ord(found[0]):02x}", escaped) + '"'


def _absolute(program: str, result: Result) -> str:
    """A service has neither the shell's PATH nor a relative program."""
    if os.sep in program:
        return os.path.normpath(os.path.join(result.job.folder, program))
    beside_python = os.path.dirname(result.host.software.python)
    return shutil.which(program) or shutil.which(program, path=beside_python) or program


def write(result: Result) -> str:
    deployment, launcher = deployment_of(result), str(study_folder(result.filed_as).absolute() / "launch.sh")
    command = through_launcher(result, launcher)
    at = 2 if launcher in command else 0
    command[at] = _absolute(command[at], result) if result.job.command else result.job.python
    lines = [*deployment.comments(), "[Unit]", "Description=A service with the settings that tune confirmed"]
    lines += ["", "[Service]", *["# Name an account without root's rights here."] * (os.getuid() == 0)]
    lines += [f"User={getpass.getuser()}", *["Restart=on-failure"] * result.scenario.serves]
    lines += [f"Environment={_quoted(f'{name}={value}')}" for name, value in deployment.plan.env.items()]
    stale = tuning_variables(result.job.inherited).keys() - deployment.plan.env.keys()
    if result.plan.clears_inherited and stale:
        lines.append(f"UnsetEnvironment={' '.join(sorted(stale))}")
    if launcher in command:
        lines.append(
            "# Copy the launcher with this unit. It finds the libraries, and starts the hook and the instances."
        )
    if secrets := variables_in(command):
        lines.append(f"# Put {', '.join(f'{name}=...' for name in secrets)} in this file, for root alone to read.")
        lines.append(f"EnvironmentFile={_SECRETS_FILE}")
    # $ is expanded in a command line only, and not in its first word.
    arguments = written(command, lambda text: text.replace("$", "$$"), "${{{}}}")[1:]
    words = list(map(_quoted, [command[0], *arguments]))
    lines += [f"WorkingDirectory={result.job.folder.replace('%', '%%')}", f"ExecStart={' '.join(words)}"]
    return "\n".join([*lines, "", "[Install]", "WantedBy=multi-user.target", ""])
