"""Says what a server's figures rest on."""

from collections.abc import Iterator

from tuner._measure.interface import Sample
from tuner._measure.lateness import most_late_share, shows_p99
from tuner._results.result import Limits, Result


def rate_held(who: str, sample: Sample, limits: Limits) -> str:
    if not sample.throughput:
        best = min(point.p99 for point in sample.curve)
        return f"{who} kept up no rate within the limit. Its best p99 was {best * 1000:.4g} ms."
    if not sample.lateness or not shows_p99(*sample.lateness):
        within = f" within a p99 of {limits.p99 * 1000:.4g} ms" if limits.p99 else ""
        return f"{who} takes an estimated {sample.throughput:.4g} requests/s{within}. No long run has shown that."
    (late, count), how = sample.lateness, f"failed or took over {limits.p99 * 1000:.4g} ms" if limits.p99 else "failed"
    bound = f"so with 95% confidence at most {most_late_share(late, count):.2%} do"
    return f"{who} held {sample.throughput:.4g} requests/s: {late} of {count:,} requests {how}, {bound}."


def about_the_rate(result: Result) -> Iterator[str]:
    if not result.sample.curve:
        return
    if result.winner:
        yield rate_held("With these settings the server", result.sample, result.limits)
    elif result.candidate_sample:
        yield rate_held("With those settings the server", result.candidate_sample, result.limits)
    yield rate_held("As it is, the server", result.baseline_sample, result.limits)
    if result.verdict == "faster" and not result.baseline_sample.throughput:
        yield "So the gain is a lower bound, against a twentieth of what the server as it is can take at any latency."


def about_the_load(result: Result) -> Iterator[str]:
    if not result.sample.curve:
        return
    near = min(result.sample.curve, key=lambda point: abs(point.rate - (result.sample.throughput or 0)))
    yield f"The load generator shared the CPUs with the server, and took {near.generator_cpus:.0%} of one at that rate."
