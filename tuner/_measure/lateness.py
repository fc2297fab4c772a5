"""What a count of late steps or requests shows about their 99th percentile."""


def most_late_share(late: int, count: int) -> float:
    """The upper end of the exact one-sided 95% interval."""
    from scipy.special import betaincinv

    return float(betaincinv(late + 1, count - late, 0.95)) if late < count else 1.0


def shows_p99(late: int, count: int) -> bool:
    return most_late_share(late, count) <= 0.01
