"""Finds the fastest way to run PyTorch on the CPUs at hand.

The public API is `apply` and `Workload`. Every name that starts with an underscore is private.
"""

from tuner._worker.api import Workload, apply

__all__ = ["Workload", "apply"]
