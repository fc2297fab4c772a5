"""The export formats, one module each."""

from collections.abc import Callable

from tuner._deploy import envfile
from tuner._deploy.deployment import deployment_of
from tuner._deploy.formats import docker, k8s, launcher, plain_json, slurm, systemd
from tuner._results.result import Result

FORMATS: dict[str, Callable[[Result], str]] = {
    "env": lambda result: envfile.write(deployment_of(result)),
    "sh": launcher.write,
    "json": plain_json.write,
    "systemd": systemd.write,
    "docker": docker.write,
    "k8s": k8s.write,
    "slurm": slurm.write,
}
