"""Says what was counted in a program, and what the claim covers."""

from collections.abc import Iterator

from tuner._measure.interface import Counting
from tuner._results.result import Result


def about_the_job(result: Result) -> Iterator[str]:
    baseline = result.baseline_sample
    if (counting := baseline.counting) is None:
        return
    samples = f", with {baseline.batch} sample(s): the rows of its input" if counting.knows_samples else ""
    if result.job.samples_per_step:
        samples = f", with {baseline.batch} sample(s), as you said"
    unknown = "" if counting.knows_samples else " Its samples could not be told, so the figures count steps."
    yield f"A step is {counting.step}{samples}.{unknown} --count-by and --samples-per-step change that."
    if counting.whole_runs:
        yield f"Whole runs were timed, start-up included, since {counting.whole_runs}."
    if result.winner and (own := result.winner.sample.counting):
        yield from _about_the_gain(own, is_throughput=result.job.objective == "throughput")


def _about_the_gain(counting: Counting, *, is_throughput: bool) -> Iterator[str]:
    length = counting.length
    if length and is_throughput:
        steps = f" Its warm steps alone are {counting.step_speedup:.2f}x as fast." if counting.step_speedup else ""
        worked_out = "" if counting.whole_runs else ", worked out from its timed steps and its start-up"
        yield f"The gain is for the whole job of {length.steps:,} step(s) in {length.seconds:.0f} s{worked_out}.{steps}"
    elif is_throughput and not counting.whole_runs:
        seen = f" The job was still running after {counting.longer_than:.0f} s." if counting.longer_than else ""
        yield f"The gain is for the warm steps, without start-up or what the job does later on.{seen}"
    if counting.pays_after:
        yield (
            f"Preparing adds {counting.preparation:.1f} s to a first start, "
            f"and has paid for itself after {counting.pays_after:,} steps."
        )
