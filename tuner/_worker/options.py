"""The settings that act on the model. They travel as variables, to a trial and to production alike."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tuner._backends import BACKENDS
from tuner._backends.interface import DTYPES


@dataclass(frozen=True)
class ModelOptions:
    dtype: str = "fp32"
    backend: str = "eager"
    channels_last: bool = False

    @classmethod
    def from_environment(cls) -> ModelOptions:
        return cls(
            dtype=_choice("TUNE_DTYPE", DTYPES),
            backend=_choice("TUNE_BACKEND", tuple(BACKENDS)),
            channels_last=_choice("TUNE_CHANNELS_LAST", ("false", "true")) == "true",
        )


def _choice(variable: str, choices: tuple[str, ...]) -> str:
    value = os.environ.get(variable, "").lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{variable} is {value!r}, but must be one of {', '.join(choices)}")
    return value
