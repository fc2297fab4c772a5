"""The machine that runs trials."""

import os
import re
import socket
from dataclasses import dataclass

from tuner._host.detect import detect
from tuner._host.machine import Hardware
from tuner._host.software import Software, probe
from tuner._measure.job import Job
from tuner._space.environment import without_tuning


@dataclass(frozen=True)
class Host:
    name: str
    hardware: Hardware
    software: Software

    def identity(self) -> dict[str, str]:
        return self.hardware.identity() | self.software.identity()


def survey(job: Job) -> Host:
    runs_python = job.command and re.fullmatch(r"python[\d.]*", os.path.basename(job.command[0]))
    python = job.command[0] if runs_python else job.python
    software = probe(python, import_torch=not job.command, environment=without_tuning(os.environ))
    return Host(socket.gethostname(), detect(), software)


def differences(ours: dict[str, str], theirs: dict[str, str], then: str, now: str) -> list[str]:
    return [
        f"{name}: {ours.get(name, 'none')} {then}, {theirs.get(name, 'none')} {now}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
