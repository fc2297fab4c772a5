"""Stock PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuner._backends.interface import DTYPES, Backend

if TYPE_CHECKING:
    pass


BACKEND = Backend("eager", lambda source: source.convert(source.model), dtypes=DTYPES, trains=True)
