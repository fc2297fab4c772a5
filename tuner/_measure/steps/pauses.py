"""Takes the time for which a process was stopped out of the times that it reports."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

from tuner._worker.protocol import Lap


def without_pauses(laps: list[Lap], switches: list[float]) -> list[Lap]:
    """`switches` holds the moments at which the process was continued and stopped, in turn, from the turn's start."""
    stops, starts = switches[1::2], switches[2::2]
    paused = [0.0, *accumulate(start - stop for stop, start in zip(stops, starts, strict=False))]

    def running_time(moment: float) -> float:
        ended = bisect_right(starts, moment)
        # A stop takes a moment to reach the process. Its clock stands still from the signal on.
        return (min(moment, stops[ended]) if ended < len(starts) else moment) - paused[ended]

    return [
        replace(
            lap,
            began=running_time(lap.began),
            ended=running_time(lap.ended),
            latency=running_time(lap.ended) - running_time(lap.ended - lap.latency),
        )
        for lap in laps
    ]
