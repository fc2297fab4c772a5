"""A server's rate is claimed only once a fresh process has held it for a long window."""

import contextlib
from dataclasses import replace

from tuner._core.warnings import WarningKind
from tuner._measure.interface import Purpose, Sample, most_memory
from tuner._results.result import Result, Trial
from tuner._space.plan import LaunchPlan
from tuner._study.confirm import NotConfirmed
from tuner._study.experiment import Experiment


def held(experiment: Experiment, plan: LaunchPlan, sample: Sample) -> Sample:
    """The sample with the rate that was held, and the latencies at that rate. Other work's is returned as it is."""
    if not sample.curve or not sample.throughput or sample.lateness:
        return sample
    experiment.observer.step(f"checking that the server keeps up with {sample.throughput:.3g} requests/s")
    measurement = experiment.measure(
        experiment.request(plan, plan, purpose=Purpose.CLAIM, sliced=False, holds=sample.throughput)
    )
    if (own := measurement.sample) is None:
        if experiment.time_left <= 0:
            raise NotConfirmed("--timeout ran out")
        raise NotConfirmed(
            f"it failed in a long run: {measurement.failure and measurement.failure.detail}", measurement
        )
    cost = 1 / own.throughput if own.throughput else sample.cost
    return replace(own, cost=cost, memory=most_memory([own, sample]))


def about_a_server(experiment: Experiment, result: Result, trials: list[Trial]) -> Result:
    """With the rate that the baseline holds and, where nothing won, the reasons that only a server can have."""
    baseline = result.baseline_sample
    with contextlib.suppress(NotConfirmed):
        result = replace(result, baseline_sample=held(experiment, result.baseline, baseline))
    if result.winner:
        return result
    samples = [trial.sample for trial in trials if trial.sample]
    if not any(sample.throughput for sample in samples):
        best = min(point.p99 for sample in samples for point in sample.curve)
        reason = f"No settings meet the limit at any rate. The best p99 seen was {best * 1000:.4g} ms."
        return replace(result, reason=reason)
    if any(warning.kind is WarningKind.GENERATOR_BOUND for warning in baseline.warnings):
        reason = "The server answers faster than tune can send requests. Give it heavier ones, or fewer CPUs."
        return replace(result, conclusive=False, reason=reason)
    return result
