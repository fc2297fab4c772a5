"""Found first on PYTHONPATH in production."""

import importlib

importlib.import_module("tune_start").start(__file__, "tuner._runtime.hook.start")
