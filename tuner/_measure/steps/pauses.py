"""Takes the time for which a process was stopped out of the times that it reports."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any


def without_pauses(report: dict[str, Any], switches: list[float]) -> dict[str, Any]:
    """`switches` holds the moments at which the process was continued and stopped, in turn, from the turn's start."""
    stops, starts = switches[1::2], switches[2::2]
    paused = [0.0, *accumulate(start - stop for stop, start in zip(stops, starts, strict=False))]

    def running_time(moment: float) -> float:
        ended = bisect_right(starts, moment)
        # A stop takes a moment to reach the process. Its clock stands still from the signal on.
        return (min(moment, stops[ended]) if ended < len(starts) else moment) - paused[ended]

    return report | {
        "progress": [(running_time(moment), samples) for moment, samples in report["progress"]],
        "latencies": [
            running_time(end) - running_time(end - latency)
            for (end, _), latency in zip(report["progress"][1:], report["latencies"], strict=True)
        ],
    }
