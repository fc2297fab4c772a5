"""Lays what a trial computed, and what its reference did from the same seed, before the judge."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tuner._runtime.base import judge
from tuner._runtime.base.tolerance import Tolerance
from tuner._worker.facts import Answer, Answers

# Two runs of the same code differ only in the order of their sums.
_SAME = Tolerance(1e-4, is_lossy=False)
# A weight that moves less than this share of the typical one moves by rounding alone.
_NEGLIGIBLE = 1e-2


def _pairs(got: Answers, want: Answers) -> Iterator[tuple[Answer, Answer]]:
    """The calls that both runs recorded."""
    ours = {answer.number: answer for answer in got.calls}
    return ((ours[answer.number], answer) for answer in want.calls if answer.number in ours)


def _input_distance(got: Answer, want: Answer) -> float:
    return judge.whole_error(np.array(got.input), np.array(want.input)) if got.tokens == want.tokens else math.inf


def have_same_first_input(got: Answers, want: Answers) -> bool:
    return all(_input_distance(*pair) <= _SAME.limit for pair in _pairs(got, want) if pair[1].number == 1)


def with_the_same_inputs(got: Answers, want: Answers) -> Answers:
    """Without the calls that were given something else, as where a program feeds on its own rounded outputs."""
    return replace(
        got, calls=[ours for ours, theirs in _pairs(got, want) if _input_distance(ours, theirs) <= _SAME.limit]
    )


def first_other_tokens(got: Answers, want: Answers) -> int | None:
    """The number of the first call that is known to have been given other tokens."""
    numbers = [theirs.number for ours, theirs in _pairs(got, want) if ours.tokens != theirs.tokens]
    texts = enumerate(zip(got.texts, want.texts, strict=False), 1)
    return min([*numbers, *(number for number, (ours, theirs) in texts if ours != theirs)], default=None)


def error_of(got: Answers, want: Answers, tolerance: Tolerance) -> float | None:
    """The relative error of the losses or, without any, of the worst output. None if nothing was recorded."""
    if want.losses:
        count = min(len(got.losses), len(want.losses))
        return judge.whole_error(np.array(got.losses[:count]), np.array(want.losses[:count])) if count else math.inf
    errors, parted = [], first_other_tokens(got, want) or math.inf
    for ours, theirs in _pairs(got, want):
        # Texts that have parted ways are reported as such. A later token may be the same by chance, after other words.
        if theirs.number >= parted:
            break
        tables = zip(ours.outputs, theirs.outputs, strict=False)
        errors += [judge.error(np.array(one), np.array(other), tolerance) for one, other in tables]
    return max(errors, default=None)


def repeats(one: Answers, other: Answers) -> bool:
    error = error_of(one, other, _SAME)
    has_same_inputs = have_same_first_input(one, other) and first_other_tokens(one, other) is None
    return has_same_inputs and error is not None and error <= _SAME.limit


def require_agreement(got: Answers, want: Answers, tolerance: Tolerance) -> float | None:
    """The error, if anything was recorded. Raises `WrongAnswer`."""
    if (error := error_of(got, want, tolerance)) is not None:
        judge.require_within(error, tolerance, "its first losses" if want.losses else "its outputs")
    if got.broken_losses and not want.broken_losses:
        raise judge.WrongAnswer(f"the loss of its backward pass number {got.broken_losses[0]} is not a finite number")
    for moment in want.moves.keys() & got.moves.keys():
        theirs = want.moves[moment]
        typical = math.hypot(*theirs) / math.sqrt(len(theirs) or 1)
        matter = [move > _NEGLIGIBLE * typical for move in theirs]
        judge.require_same_sizes(got.moves[moment], theirs, matter, f"after {moment}, its updates")
    return error
