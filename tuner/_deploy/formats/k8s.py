"""A Pod with the variables and whole, exclusive CPUs."""

import json
from dataclasses import replace

from tuner._deploy.deployment import deployment_of, launcher_purpose
from tuner._results.result import Result
from tuner._space.layout import place
from tuner._space.placeholders import fill

_MEMORY_HEADROOM = 1.5


def _text(value: str) -> str:
    """A JSON string is YAML too. Kubernetes expands $(NAME) unless the dollar is doubled."""
    return json.dumps(value.replace("$", "$$"), ensure_ascii=False)


def write(result: Result) -> str:
    deployment, plan, hardware = replace(deployment_of(result), hook=None), result.plan, result.host.hardware
    used = {cpu for where in place(plan.layout, hardware) for cpu in where.cpus}
    # Kubernetes counts hardware threads, so a core costs all of its own.
    cpus = sum(len(core.cpus) for core in hardware.cores if used & set(core.cpus))
    sample = result.winner.sample if result.winner else result.baseline_sample
    amounts = (
        f'{{cpu: "{min(cpus, hardware.budget)}", memory: "{max(64, int(sample.memory * _MEMORY_HEADROOM) >> 20)}Mi"}}'
    )
    command = fill(result.job.command, plan.placeholders) or ["python", "your_script.py"]
    lines = [
        *deployment.comments(),
        "# Equal requests and limits give exclusive cores under the kubelet's static CPU policy.",
    ]
    if plan.layout.pinned or plan.hooked:
        lines.append(f"# Put the launcher in the image, {launcher_purpose(plan)}: tune export --format sh -o launch.sh")
        command = ["/bin/sh", "launch.sh", *command]
    env = [f"        - {{name: {_text(name)}, value: {_text(value)}}}" for name, value in deployment.variables.items()]
    lines += [
        "apiVersion: v1",
        "kind: Pod",
        "metadata:",
        "  name: tuned",
        "spec:",
        "  containers:",
        "    - name: main",
        "      image: your-image",
        f"      command: [{', '.join(map(_text, command))}]",
        "      env:" if env else "      env: []",
        *env,
        "      resources:",
        f"        requests: {amounts}",
        f"        limits: {amounts}",
    ]
    return "\n".join([*lines, ""])
