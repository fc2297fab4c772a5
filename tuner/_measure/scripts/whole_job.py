"""Works out what a whole job gains from what some of its steps do, and how far off that may be."""

from collections.abc import Sequence

from tuner._measure.interface import Length
from tuner._measure.scripts.look import Look

# At least this share of the job's stepping is taken to be unlike the timed steps, and so perhaps to gain nothing.
_LEAST_UNLIKE = 0.15


def length_by(faster: Look, baseline: Look) -> Length | None:
    """The baseline's, from its pace so far and from a faster run that reached the end."""
    if faster.length is None or (faster.kind, faster.batch) != (baseline.kind, baseline.batch):
        return None
    stepping = baseline.step_seconds * (faster.length.steps - 1)
    ending = faster.length.seconds - faster.start_seconds - faster.length.stepping_seconds
    return Length(baseline.start_seconds + stepping + ending, stepping, faster.length.steps)


def job_costs(
    length: Length, samples: float, costs: Sequence[float], extras: Sequence[float], *, with_start_up: bool
) -> tuple[list[float], tuple[float, float]]:
    """The seconds a sample of the trial and of the reference, and the factors by which the gain may be less or more.

    `costs` are those of the timed steps, and `extras` the seconds that each side spends on preparing. Where the job's
    steps took longer than the timed ones explain, as with evaluations and checkpoints, half of the rest gains.
    """
    # The machine's speed has changed since the job's length was taken, so only the steps' ratio is used.
    ratio = costs[0] / costs[1]
    # The time from the first step's end to the last one's lacks one step.
    stepping = min(length.seconds, length.stepping_seconds * length.steps / max(1, length.steps - 1))
    fixed = length.seconds - stepping if with_start_up else 0.0
    unlike = max(0.0, 1 - costs[1] * samples / stepping) if with_start_up else 0.0

    def seconds(unchanged: float) -> float:
        return fixed + extras[0] + stepping * (unchanged + (1 - unchanged) * ratio)

    likely, ends = seconds(unlike / 2), (seconds(0.0), seconds(max(_LEAST_UNLIKE, unlike)))
    return [likely / samples, (fixed + extras[1] + stepping) / samples], (likely / max(ends), likely / min(ends))
