"""When the requests of a window are due."""

import numpy as np

_DRAWS = 64
# A queue that is fuller than this says nothing about a short window.
_FULLEST = 0.95


def poisson_arrivals(rate: float, count: int, utilisation: float, seed: int) -> list[float]:
    """Of many draws, the one whose bursts are typical.

    The tail of a short window rests on its one or two worst bursts. So the draw is taken that makes the requests of
    a plain queue wait as long, at the 99th percentile, as all the draws together do.
    """
    gaps = np.random.default_rng(seed).exponential(size=(_DRAWS, count))
    gaps /= gaps.mean(axis=1, keepdims=True)
    backlog = np.cumsum(min(utilisation, _FULLEST) - gaps, axis=1)
    waits = backlog - np.minimum.accumulate(np.minimum(backlog, 0), axis=1)
    typical = np.argmin(abs(np.percentile(waits, 99, axis=1) - np.percentile(waits, 99)))
    return [float(moment) for moment in np.cumsum(gaps[typical]) / rate]
