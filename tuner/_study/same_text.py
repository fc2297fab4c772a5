"""Keeps settings that may change a model's greedy text out of the export, unless the user has asked for them."""

from tuner._measure.interface import Sample
from tuner._measure.job import Job
from tuner._results.result import is_fp32
from tuner._space.space import Space
from tuner._space.values import Settings


def is_held_back(job: Job, space: Space, settings: Settings, sample: Sample | None) -> bool:
    """Another precision that writes the same for a few prompts does not for all, so it is held back either way."""
    if sample is None or sample.same_text is None or job.tolerance is not None:
        return False
    changed = [name for name, value in space.changes(settings).items() if name == "dtype" or not is_fp32({name: value})]
    if changed:
        return not all(space.axes[name].explicit for name in changed)
    return (is_fp32(settings) or space.own_dtype != "fp32") and not sample.same_text
