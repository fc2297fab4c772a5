"""A Job for work that ends, or a Deployment for a server, with whole CPUs."""

from typing import Any

import yaml

from tuner._deploy.deployment import (
    UNKNOWN_MEMORY,
    command_of,
    deployment_of,
    memory_request,
    port_of,
    through_launcher,
)
from tuner._deploy.formats.docker import LAUNCHER
from tuner._deploy.secret_variables import variables_in, written
from tuner._results.result import Result
from tuner._space.layout import place

_SECRET = "tuned"


def _text(value: str) -> str:
    """Kubernetes expands $(NAME) unless the dollar is doubled."""
    return value.replace("$", "$$")


def _container(result: Result) -> dict[str, Any]:
    hardware = result.host.hardware
    used = {cpu for where in place(result.plan.layout, hardware) for cpu in where.cpus}
    # Kubernetes counts hardware threads, so a core costs all of its own.
    cpus = min(hardware.budget, sum(len(core.cpus) for core in hardware.cores if used & set(core.cpus)))
    memory = memory_request(result)
    amounts = {"cpu": str(cpus), **({"memory": f"{memory}Mi"} if memory else {})}
    command = through_launcher(result, LAUNCHER)
    # The launcher finds the preloaded libraries in the image, or stops.
    env: list[Any] = [{"name": name, "value": _text(value)} for name, value in deployment_of(result).plan.env.items()]
    env += [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": _SECRET, "key": name}}} for name in variables_in(command)
    ]
    return {
        "name": "main",
        "image": "your-image",
        "args": written(command, _text, "$({})"),
        "env": env,
        "resources": {"requests": amounts, "limits": dict(amounts)},
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }


def write(result: Result) -> str:
    container, labels = _container(result), {"app": "tuned"}
    # DataLoader workers pass batches through /dev/shm, which otherwise holds 64 MB.
    pod = {"containers": [container], "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}]}
    comments = [
        *deployment_of(result).comments(),
        "# Equal requests and limits give exclusive cores under the kubelet's static CPU policy.",
        *["# The image needs the launcher: tune export --format docker"] * (LAUNCHER in container["args"]),
        "# The image's ENTRYPOINT, if it has one, must run its arguments, as tini and most scripts do.",
        "# If it is the program itself, rename args to command, which replaces it.",
    ]
    if memory_request(result) is None:
        comments.append(UNKNOWN_MEMORY)
    if secrets := variables_in(command_of(result)):
        literals = " ".join(f"--from-literal={name}=..." for name in secrets)
        comments.append(f"# The command takes its secrets from: kubectl create secret generic {_SECRET} {literals}")
    if result.scenario.serves:
        comments.append("# Have the server listen on 0.0.0.0, or nothing outside the Pod reaches it.")
        port = port_of(result)
        container |= {"ports": [{"containerPort": port}], "readinessProbe": {"tcpSocket": {"port": port}}}
        template = {"metadata": {"labels": labels}, "spec": pod}
        kind = {"apiVersion": "apps/v1", "kind": "Deployment"}
        spec = {"replicas": 1, "selector": {"matchLabels": dict(labels)}, "template": template}
    else:
        kind = {"apiVersion": "batch/v1", "kind": "Job"}
        spec = {"backoffLimit": 0, "template": {"spec": {"restartPolicy": "Never", **pod}}}
    document = {**kind, "metadata": {"name": "tuned"}, "spec": spec}
    return "\n".join([*comments, yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=120)])


class _Dumper(yaml.SafeDumper):
    """Kubernetes reads y, n and 1e3 as other than text, where PyYAML would leave them unquoted."""

    def represent_str(self, data: str) -> Any:
        is_word = data[:1].isalpha() and len(data) > 1
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
