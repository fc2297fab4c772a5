"""Measures plans beside the baseline on fresh pairs. Only these runs give a reported gain."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tuner._measure.interface import Measurement, Purpose, Request, Sample
from tuner._results.result import Confirmed
from tuner._space.plan import LaunchPlan
from tuner._study.experiment import Experiment, stopped_by
from tuner._study.thresholds import DOUBTFUL_PAIRS, FEWEST_PAIRS, USUAL_PAIRS
from tuner._study.verdict import Claim, is_decided, is_settled, summary_of


def confirm(experiment: Experiment, claims: Sequence[Claim], baseline: LaunchPlan, allowance: float) -> None:
    """Adds pairs while the first claim is in doubt. The others share its runs of the baseline, up to the fewest pairs.

    A program's job is stopped if it outlasts `allowance` seconds in the first pair, and then at that step in all.
    """
    first = claims[0]
    while not experiment.budget.is_over:
        wanting = [claim for claim in claims if len(claim.pairs) < FEWEST_PAIRS and not claim.failed]
        wanting = wanting or [first] * _pairs_to_add(experiment, first)
        if not wanting:
            return
        request = experiment.request(first.plan, baseline, purpose=Purpose.CLAIM, fresh=True, whole=True)
        request = replace(request, stop_at=_stop_in(claims), allowance=allowance)
        requests = [_numbered(request, claim, wanting[:index].count(claim)) for index, claim in enumerate(wanting)]
        for claim, measurement in zip(wanting, experiment.measure_all(requests), strict=True):
            if not measurement.failure:
                claim.pairs.append(measurement)
            elif not experiment.budget.is_over:
                claim.failed = measurement


def _numbered(request: Request, claim: Claim, under_way: int) -> Request:
    """The sides take turns at going first, so that a trend cancels."""
    number = len(claim.pairs) + under_way
    return replace(request, plan=claim.plan, reference_first=number % 2 == 0, profile=number == 0)


def _stop_in(claims: Sequence[Claim]) -> float | None:
    for sample in (pair.reference for claim in claims for pair in claim.pairs):
        return sample.counting.stop.samples if sample and sample.counting and sample.counting.stop else math.inf
    return None


def _pairs_to_add(experiment: Experiment, claim: Claim) -> int:
    """As many as there are hosts, up to the next look at them."""
    if claim.failed or is_settled(claim):
        return 0
    latest, budget, measured = claim.pairs[-1], experiment.budget, summary_of(claim)
    seconds = latest.seconds * min(2, latest.group) + experiment.closing_seconds
    if is_decided(measured):
        has_time = budget.can_spare(seconds)
    elif measured.speedup.low > 1 and len(claim.pairs) < DOUBTFUL_PAIRS:
        # Without them, a gain that is nearly shown would be lost to keep to the usual length.
        has_time = budget.fits_the_timeout(seconds)
    else:
        has_time = budget.allows(seconds)
    return min(experiment.measurer.slots, USUAL_PAIRS - len(claim.pairs) % USUAL_PAIRS) if has_time else 0


def hold(experiment: Experiment, plan: LaunchPlan, sample: Sample) -> Measurement | None:
    """A server's rate is claimed only once a fresh process has held it for a long window. Other work needs none."""
    if not sample.curve or not sample.throughput:
        return None
    experiment.observer.step(f"checking that the server keeps up with {sample.throughput:.3g} requests/s")
    return experiment.measure(experiment.request(plan, plan, purpose=Purpose.CLAIM, holds=sample.throughput))


def hold_claim(experiment: Experiment, claim: Claim) -> None:
    if measurement := hold(experiment, claim.plan, summary_of(claim).sample):
        claim.held = measurement.sample
        claim.failed = measurement if measurement.failure and not experiment.budget.is_over else None


def compare(experiment: Experiment, plan: LaunchPlan, reference: LaunchPlan, pairs: int, names: list[str]) -> Confirmed:
    """On a fixed number of pairs, timed as trials are. `names` are those of the two, for the error if one fails."""
    claim, request = Claim(plan, noise=None), experiment.request(plan, reference, purpose=Purpose.CLAIM, fresh=True)
    for number in range(pairs):
        claim.pairs.append(measurement := experiment.measure(replace(request, reference_first=number % 2 == 0)))
        if failure := measurement.failure:
            raise stopped_by(names[1] if failure.in_reference else names[0], failure, measurement.log)
    return summary_of(claim)
