"""A service unit."""

import re
import shutil
from dataclasses import replace

from tuner._deploy.deployment import deployment_of, launcher_purpose
from tuner._results.result import Result
from tuner._space.environment import tuning_variables
from tuner._space.placeholders import fill
from tuner._storage.files import study_folder

_STAND_IN = ("/bin/echo", "replace this with your command")


def _quoted(text: str) -> str:
    """systemd expands % everywhere."""
    escaped = re.sub(r'[\\"]', r"\\\g<0>", text).replace("%", "%%")
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda found: f"\\x{ord(found[0]):02x}", escaped) + '"'


def write(result: Result) -> str:
    deployment, plan = replace(deployment_of(result), hook=None), result.plan
    program, *arguments = fill(result.job.command, plan.placeholders) or _STAND_IN
    command = [shutil.which(program) or program, *arguments]
    lines = [
        *deployment.comments(),
        "[Unit]",
        "Description=A service with the settings that tune confirmed",
        "",
        "[Service]",
    ]
    lines += [f"Environment={_quoted(f'{name}={value}')}" for name, value in deployment.variables.items()]
    if plan.clears_inherited and (stale := tuning_variables(result.job.inherited).keys() - deployment.variables.keys()):
        lines.append(f"UnsetEnvironment={' '.join(sorted(stale))}")
    if plan.layout.pinned or plan.hooked:
        launcher = study_folder(result.study).absolute() / "launch.sh"
        lines.append(f"# Copy the launcher with this unit, {launcher_purpose(plan)}: tune export --format sh")
        command = ["/bin/sh", str(launcher), *command]
    # $ is expanded in a command line only, and not in its first word.
    words = [_quoted(command[0]), *(_quoted(word.replace("$", "$$")) for word in command[1:])]
    lines += [f"WorkingDirectory={result.job.folder.replace('%', '%%')}", f"ExecStart={' '.join(words)}"]
    return "\n".join([*lines, "", "[Install]", "WantedBy=multi-user.target", ""])
