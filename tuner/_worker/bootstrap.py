"""Runs our modules under an interpreter where this package is not installed.

Only the package itself is made importable. Putting its parent folder on the path would also expose the
controller's torch and numpy to that interpreter.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# On PYTHONPATH, it gives a program the runtime's start-up hook, and what a trial adds to that.
TRIAL_SITE = os.path.join(_PACKAGE, "_worker", "site")


def module_command(python: str, module: str, *flags: str) -> list[str]:
    """The command that calls `main()` of one of our modules."""
    return [python, *flags, os.path.abspath(__file__), module]


def load_package() -> None:
    spec = importlib.util.spec_from_file_location("tuner", os.path.join(_PACKAGE, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["tuner"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tuner"])


if __name__ == "__main__":
    # Our module names must not shadow the user's.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_PACKAGE + "/_worker")]
    load_package()
    importlib.import_module(sys.argv.pop(1)).main()
