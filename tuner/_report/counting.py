"""Says what was counted in a program, what the claim covers, and what a start costs."""

from collections.abc import Iterator

from tuner._results.result import Confirmed, Result
from tuner._runtime.options import HOLD_THREADS
from tuner._space.proof import OWN_THREADS

# Starts differ by about this much from one to the next.
_NOTICEABLE_SECONDS = 0.5


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def what_gains(result: Result) -> str:
    """Follows the gain, with a space before it."""
    job, counting = result.job, result.baseline_sample.counting
    if job.job_length:
        return f" for a job of {duration(job.job_length)} with its start"
    if job.count_by == "run":
        return " from start to exit"
    return " in the work after the start" if counting and job.objective == "throughput" else ""


def pairs_behind(measured: Confirmed) -> str:
    counting = measured.reference.counting
    if not (counting and counting.work_seconds):
        return f"{measured.pairs} fresh pairs of processes"
    if counting.stop is None:
        return f"{measured.pairs} pairs of whole runs"
    stretch = f"{counting.stop.steps:,} steps ({duration(counting.work_seconds)} of the baseline's work)"
    return f"{measured.pairs} pairs of runs that were stopped after the first {stretch}"


def start_cost(measured: Confirmed) -> str | None:
    if (longer := measured.longer_start) is None:
        return None
    if longer < _NOTICEABLE_SECONDS:
        return "A start takes about as long as before." if longer > -_NOTICEABLE_SECONDS else "A start is quicker too."
    gain, cost = measured.work_gain or 1, f"A start takes {longer:.1f} s more"
    if gain <= 1 or measured.sample.curve:
        return f"{cost}."
    return f"{cost}, so the settings pay for work that takes over {duration(max(1, longer / (1 - 1 / gain)))} today."


def about_the_threads(result: Result) -> Iterator[str]:
    if HOLD_THREADS in result.plan.env and (line := result.sample.applied.get(OWN_THREADS)):
        yield f"The hook holds the thread count at {result.plan.env['OMP_NUM_THREADS']}, and so overrides {line}."


def about_the_job(result: Result) -> Iterator[str]:
    baseline = result.baseline_sample
    if (counting := baseline.counting) is None:
        return
    samples = f", with {baseline.batch} sample(s)" if counting.knows_samples else ""
    if result.job.samples_per_step:
        samples += ", as you said"
    unknown = "" if counting.knows_samples else " Its samples could not be told, so the figures count steps."
    yield f"A step is {counting.step}{samples}.{unknown} --count-by and --samples-per-step change that."
    if counting.whole_runs:
        yield f"Whole runs were timed, since {counting.whole_runs}."
    if result.winner and (whole := result.winner.whole_job):
        yield f"From start to exit, this job was {whole:.2f}x as fast."
    elif result.winner and counting.stop:
        yield "The rest of the job was not seen. A longer --timeout or a smaller sample would cover it."
