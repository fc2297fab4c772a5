"""Where tune keeps what it can make again."""

from __future__ import annotations

import os
from collections.abc import Mapping

INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"


def cache_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tune")


def chosen_inductor_folder(variables: Mapping[str, str]) -> str | None:
    """Our part of the cache that the user named. Importing Inductor sets the variable too, which is no choice."""
    chosen = variables.get(INDUCTOR_CACHE, "")
    is_default = not chosen or os.path.basename(chosen).startswith("torchinductor_")
    return None if is_default else os.path.join(chosen, "tune")
