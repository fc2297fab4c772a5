"""How far a setting may move a model's answers."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

# Carries `--tolerance` to a trial of a program, and to production.
TOLERANCE = "TUNE_TOLERANCE"
DEFAULT_TOLERANCE = 0.05
# Other kernels in fp32 only add in another order, which moves outputs by about a millionth.
EXACT_TOLERANCE = 1e-3
# oneDNN reads all three.
_MATH_MODES = tuple(f"{prefix}_DEFAULT_FPMATH_MODE" for prefix in ("ONEDNN", "DNNL", "MKLDNN"))


def lowers_math_mode(variables: Mapping[str, object]) -> bool:
    return any(str(variables.get(name) or "strict").lower() != "strict" for name in _MATH_MODES)


def is_lossy(settings: Mapping[str, object]) -> bool:
    """Whether a trial's settings, or the variables that carry them, ask for less precision than fp32."""
    dtypes = (str(settings.get(name) or "fp32").lower() for name in ("dtype", "TUNE_DTYPE"))
    return any(dtype != "fp32" for dtype in dtypes) or bool(settings.get("onednn_fpmath")) or lowers_math_mode(settings)


@dataclass(frozen=True)
class Tolerance:
    # What the user allows a lower precision. None if they did not say.
    asked: float | None
    # Whether the answers carry more than fp32's rounding.
    is_lossy: bool

    @classmethod
    def from_environment(cls) -> Tolerance:
        text = os.environ.get(TOLERANCE)
        asked = float(text) if text else None
        if asked is not None and not 0 <= asked < math.inf:
            raise ValueError(f"{TOLERANCE} is {text!r}, but must be a number of at least 0")
        return cls(asked, is_lossy(os.environ))

    @property
    def limit(self) -> float:
        """The largest relative error that passes. Asking for more never loosens it for fp32."""
        allowed = DEFAULT_TOLERANCE if self.asked is None else self.asked
        return allowed if self.is_lossy else min(allowed, EXACT_TOLERANCE)
