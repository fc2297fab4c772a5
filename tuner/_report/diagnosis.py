"""A diagnosis in words, and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tuner._measure.interface import Diagnosis

PARTS = {"model": "the model", "data": "waiting for data", "other": "other Python"}
_SHOWN = 3
_NO_BOUND = 20
# An operator or a function with less of the time than this is not named.
_LEAST_SHARE = 0.01


def about_the_limit(diagnosis: Diagnosis) -> str | None:
    if (limit := diagnosis.limit) is None:
        return None
    rate, peak = limit.operations / 1e9, limit.peak_operations / 1e9
    reached = f"The model computes in {limit.dtype} at {rate / peak:.0%} of this CPU's peak of {peak:,.0f} GFLOP/s"
    if limit.is_by_memory:
        reached += f", and reads its weights at {limit.share:.0%} of the {limit.peak_bytes / 1e9:.0f} GB/s possible"
    if limit.share < 1 / _NO_BOUND:
        return f"{reached}, so the machine is not what holds it back."
    return f"{reached}. The same work in that precision can be at most {1 / limit.share:.1f}x as fast."


def split_lines(diagnosis: Diagnosis) -> Iterator[str]:
    parts = ", ".join(f"{words} {diagnosis.shares[part]:.0%}" for part, words in PARTS.items())
    watched = f"{diagnosis.watched_seconds:.1f} s {'until it ended' if diagnosis.job_seconds else 'that were watched'}"
    yield f"It starts in {diagnosis.start_seconds:.1f} s. Of the {watched}: {parts}."
    yield about_the_limit(diagnosis) or f"The model computes in {diagnosis.dtype}. Its arithmetic was not counted."
    for what, shares in (("operators", diagnosis.operators), ("Python", diagnosis.functions)):
        heaviest = [f"{name} {share:.0%}" for name, share in list(shares.items())[:_SHOWN] if share >= _LEAST_SHARE]
        if heaviest:
            yield f"The heaviest {what}: {'; '.join(heaviest)}."
    most = f"{diagnosis.most_gain:.1f}x as fast" if diagnosis.most_gain < _NO_BOUND else f"over {_NO_BOUND}x as fast"
    what = "the whole job" if diagnosis.job_seconds else "its steps"
    yield f"A model that took no time at all would make {what} {most}."


def lines(diagnosis: Diagnosis) -> Iterator[str]:
    yield "Where the time goes:"
    yield from (f"  {line}" for line in split_lines(diagnosis))
    if diagnosis.findings:
        yield "What there is to gain:"
        yield from (f"  {number}. {text}" for number, text in enumerate(diagnosis.findings, 1))


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    limit = diagnosis.limit and asdict(diagnosis.limit) | {"share": diagnosis.limit.share}
    return asdict(diagnosis) | {"most_gain": diagnosis.most_gain, "limit": limit}
