"""Found first on PYTHONPATH by every interpreter of a `--steps` trial. Installs the hook, then steps aside."""

import importlib
import os
import runpy
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    before = set(sys.modules)
    runpy.run_path(os.path.join(os.path.dirname(here), "bootstrap.py"))["load_package"]()
    importlib.import_module("tuner._worker.hook").install()
    # The script may have a module of its own called tuner.
    for name in set(sys.modules) - before:
        if name.partition(".")[0] == "tuner":
            del sys.modules[name]

    this_module = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


_start()
