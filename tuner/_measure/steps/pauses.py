"""Takes the time for which a process was stopped out of the times that it reports."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

from tuner._worker.protocol import Ran


def without_pauses(report: Ran, switches: list[float]) -> Ran:
    """`switches` holds the moments at which the process was continued and stopped, in turn, from the turn's start."""
    stops, starts = switches[1::2], switches[2::2]
    paused = [0.0, *accumulate(start - stop for stop, start in zip(stops, starts, strict=False))]

    def running_time(moment: float) -> float:
        ended = bisect_right(starts, moment)
        # A stop takes a moment to reach the process. Its clock stands still from the signal on.
        return (min(moment, stops[ended]) if ended < len(starts) else moment) - paused[ended]

    ends = [moment for moment, _ in report.progress[1:]]
    return replace(
        report,
        progress=[(running_time(moment), samples) for moment, samples in report.progress],
        latencies=[
            running_time(end) - running_time(end - latency) for end, latency in zip(ends, report.latencies, strict=True)
        ],
    )
