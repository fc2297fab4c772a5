"""Counts the start into a measurement's costs, where the length of the job in production is known."""

from collections.abc import Sequence
from dataclasses import replace

from tuner._measure.interface import Measurement, Request, Sample
from tuner._measure.job import Job
from tuner._results.result import Trial


def for_the_job(job: Job, request: Request, measurement: Measurement, trials: Sequence[Trial]) -> Measurement:
    """A job of the length L costs its start, and L divided by the gain of its work."""
    sample, reference = measurement.sample, measurement.reference
    if not (sample and reference and reference.start_seconds):
        return measurement
    baseline = trials[0].sample if trials and trials[0].sample else reference
    timed = reference if request.reference == (request.baseline or request.reference) else baseline
    # Whole runs that were asked for by name are the job.
    own_length = timed.counting.work_seconds if timed.counting and job.count_by == "run" else None
    if not ((length := job.job_length or own_length) and timed.throughput):
        return measurement
    samples = length * timed.throughput

    def with_its_start(side: Sample) -> Sample:
        # Trials import side by side, so of their starts only the preparation is their own.
        preparing = side.fast_path.prepare_seconds if side.fast_path else 0.0
        start = side.start_seconds if request.whole or own_length else (baseline.start_seconds or 0) + preparing
        return replace(side, cost=side.cost + (start or 0) / samples)

    return replace(measurement, sample=with_its_start(sample), reference=with_its_start(reference))
