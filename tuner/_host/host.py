"""The machine that runs trials."""

from dataclasses import dataclass

from tuner._host.machine import Hardware
from tuner._host.software import Software


@dataclass(frozen=True)
class Host:
    name: str
    hardware: Hardware
    software: Software

    def identity(self) -> dict[str, str]:
        return self.hardware.identity() | self.software.identity()


def differences(ours: dict[str, str], theirs: dict[str, str], then: str, now: str) -> list[str]:
    return [
        f"{name}: {ours.get(name, 'none')} {then}, {theirs.get(name, 'none')} {now}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
