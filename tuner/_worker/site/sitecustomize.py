"""Found first on PYTHONPATH in a trial. It starts the runtime's hook, with what only a trial needs."""

import importlib
import os
import sys

if os.environ.get("TUNE_CALLS_HELD"):
    importlib.import_module("tune_held_calls").install()
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
sys.path.insert(0, os.path.join(_PACKAGE, "_runtime", "site"))
_is_counted = bool(os.environ.get("TUNE_TRIAL"))
if _is_counted:
    importlib.import_module("tune_own_variables").install()
_hook = "tuner._worker.hook.start" if _is_counted else "tuner._runtime.hook.start"
importlib.import_module("tune_start").start(__file__, _hook, always=_is_counted)
