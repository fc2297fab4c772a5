"""The settings that act on the model. They travel as variables, to a trial and to production alike."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from tuner._runtime.backends import BACKENDS
from tuner._runtime.backends.interface import DTYPES

# Switches the start-up hook on. It names the entry of PYTHONPATH that holds the hook.
HOOK = "TUNE_HOOK"
# Has the hook change nothing, but say so if the program runs a model without `tuner.apply`.
EXPECTS_APPLY = "TUNE_EXPECTS_APPLY"
# Has the hook let the instances of a server listen on one port.
SHARE_PORT = "TUNE_SHARE_PORT"
# Has the hook keep the OMP_NUM_THREADS that the program was started with, whatever count the program sets.
HOLD_THREADS = "TUNE_HOLD_THREADS"
# The same in all instances of one launch. Only those may share a port.
LAUNCH = "TUNE_LAUNCH"
# Names the file in which a deployed program says how its models run.
STATUS = "TUNE_STATUS"
# The env files of earlier releases may hold these.
RETIRED = ("TUNE_LOADER_WORKERS", "TUNE_STATIC_CACHE")
# Names the folder of the int8 models that were judged by their task.
INT8_MODELS = "TUNE_INT8_MODELS"
MODEL_VARIABLES = (
    "TUNE_DTYPE",
    "TUNE_BACKEND",
    "TUNE_CHANNELS_LAST",
    "TUNE_FUSED_OPTIMIZER",
    "TUNE_FLUSH_DENORMAL",
    "TUNE_SKIP_PADDING",
    "TUNE_STREAMS",
)
_SWITCH = ("false", "true")


@dataclass(frozen=True)
class ModelOptions:
    dtype: str = "fp32"
    backend: str = "eager"
    channels_last: bool = False
    fused_optimizer: bool = False
    flush_denormal: bool = False
    skip_padding: bool = False
    # fp32 was asked for by name, so layers whose weights have 16 bits compute in it too.
    widens: bool = False
    streams: int = 1

    @classmethod
    def from_environment(cls, variables: Mapping[str, str] = os.environ) -> ModelOptions:
        def choice(variable: str, choices: tuple[str, ...]) -> str:
            value = variables.get(variable, "").lower() or choices[0]
            if value not in choices:
                raise ValueError(f"{variable} is {value!r}, but must be one of {', '.join(choices)}")
            return value

        streams = variables.get("TUNE_STREAMS") or "1"
        if not streams.isdecimal() or int(streams) < 1:
            raise ValueError(f"TUNE_STREAMS is {streams!r}, but must be a whole number from 1 up")
        return cls(
            dtype=choice("TUNE_DTYPE", DTYPES),
            backend=choice("TUNE_BACKEND", ("eager", *(name for name in BACKENDS if name != "eager"))),
            channels_last=choice("TUNE_CHANNELS_LAST", _SWITCH) == "true",
            fused_optimizer=choice("TUNE_FUSED_OPTIMIZER", _SWITCH) == "true",
            flush_denormal=choice("TUNE_FLUSH_DENORMAL", _SWITCH) == "true",
            skip_padding=choice("TUNE_SKIP_PADDING", _SWITCH) == "true",
            widens=variables.get("TUNE_DTYPE", "").lower() == "fp32",
            streams=int(streams),
        )

    @property
    def changes_calls(self) -> bool:
        return self.changes_kernels or self.changes_batches

    @property
    def changes_batches(self) -> bool:
        return self.skip_padding or self.streams > 1

    @property
    def changes_kernels(self) -> bool:
        return (self.dtype, self.backend, self.channels_last) != ("fp32", "eager", False)

    @property
    def names_dtype(self) -> bool:
        return self.widens or self.dtype != "fp32"

    @property
    def needs_guard(self) -> bool:
        return self.changes_calls or self.flush_denormal or self.widens
