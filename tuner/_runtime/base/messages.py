"""Dataclasses as lines of JSON, for the pipes and sockets between our processes."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

# No variable or operator has this name, so a plain dict is never taken for a message.
_TAG = "=message"
_TYPES: dict[str, type] = {}


@dataclass(frozen=True)
class Message:
    """Subclasses hold JSON's types and other messages. A tuple arrives as a list."""

    def __init_subclass__(cls) -> None:
        _TYPES[cls.__name__] = cls

    def encode(self) -> bytes:
        return json.dumps(self, default=lambda part: {_TAG: type(part).__name__, **vars(part)}).encode() + b"\n"


def decode(line: bytes | str) -> Any:
    return json.loads(line, object_hook=lambda fields: _TYPES[fields.pop(_TAG)](**fields) if _TAG in fields else fields)
