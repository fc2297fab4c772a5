"""The machine that runs trials."""

from dataclasses import dataclass, replace

from tuner._host.machine import Hardware
from tuner._host.software import Software


@dataclass(frozen=True)
class Host:
    name: str
    hardware: Hardware
    software: Software

    @classmethod
    def of(cls, name: str, hardware: Hardware, software: Software) -> "Host":
        """With the flags of the CPU that only torch could tell."""
        return cls(name, replace(hardware, flags=tuple(sorted({*hardware.flags, *software.unlisted_flags}))), software)

    def identity(self) -> dict[str, str]:
        return self.hardware.identity() | self.software.identity()


def differences(ours: dict[str, str], theirs: dict[str, str], then: str, now: str) -> list[str]:
    return [
        f"{name}: {ours.get(name, 'none')} {then}, {theirs.get(name, 'none')} {now}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
