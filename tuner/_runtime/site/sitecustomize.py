"""Found first on PYTHONPATH in production."""

import tune_start

tune_start.start(__file__, "tuner._runtime.hook.start")
