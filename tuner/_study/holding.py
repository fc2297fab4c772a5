"""A server's rate is claimed only once a fresh process has held it for a long window."""

from dataclasses import replace

from tuner._measure.interface import Sample
from tuner._space.plan import LaunchPlan
from tuner._study.confirm import NotConfirmed
from tuner._study.experiment import Experiment


def held(experiment: Experiment, plan: LaunchPlan, sample: Sample) -> Sample:
    """The sample with the rate that was held, and the latencies at that rate. Other work's is returned as it is."""
    if not experiment.scenario.serves or not sample.throughput or sample.lateness:
        return sample
    experiment.observer.step(f"holding {sample.throughput:.3g} requests/s")
    measurement = experiment.measure(experiment.request(plan, plan, sliced=False, holds=sample.throughput))
    if (own := measurement.sample) is None:
        if experiment.time_left <= 0:
            raise NotConfirmed("--timeout ran out")
        raise NotConfirmed(
            f"it failed in a long run: {measurement.failure and measurement.failure.detail}", measurement
        )
    cost = 1 / own.throughput if own.throughput else sample.cost
    return replace(own, cost=cost, memory=max(own.memory, sample.memory))
