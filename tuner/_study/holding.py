"""What only a server's result needs."""

from dataclasses import replace

from tuner._core.warnings import WarningKind
from tuner._results.result import Result, Trial
from tuner._study.confirm import hold
from tuner._study.experiment import Experiment
from tuner._study.verdict import as_held


def about_a_server(experiment: Experiment, result: Result, trials: list[Trial]) -> Result:
    """With the rate that the baseline holds, if there is time, and the reasons that only a server can have."""
    baseline = result.baseline_sample
    if experiment.budget.allows(experiment.closing_seconds):
        measurement = hold(experiment, result.baseline, baseline)
        if measurement and measurement.sample:
            result = replace(result, baseline_sample=as_held(baseline, measurement.sample))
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
