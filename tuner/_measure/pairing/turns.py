"""Takes runners from their start to their proof: in rounds of one turn each, in an order that cancels a trend."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

from tuner._measure.pairing.runner import Work
from tuner._measure.pairing.side import Side

_ENDED = object()


def bring_up(trials: Sequence[Side], reference: Side | None, memory_room: float) -> None:
    """All load at once, and then warm up one after the other. A trial that fails leaves the others running."""
    sides = [side for side in (reference, *trials) if side and not side.is_warm]
    for side in sides:
        with side.blamed():
            side.runner.load()
    for side in sides:
        if trials and all(trial.failed for trial in trials):
            return
        if reference and side is not reference:
            side.runner.allow_memory((memory_room - (reference.runner.memory or 0)) / len(trials))
        if not side.failed:
            with side.blamed():
                side.runner.warm()
                side.is_warm = True


def take_turns(work: Work[Any], trials: Sequence[Side], reference: Side | None, shuffler: random.Random) -> bool:
    """Each trial leaves once its ratio is known well enough. False if one failed, which spoils the others' round."""
    going, request = list(trials), trials[0].request
    order = [side for side in ((reference, *going) if request.reference_first else (*going, reference)) if side]
    for number in itertools.count(1):
        pace = work.pace([side.runner for side in order], request)
        if not _take_round(order, pace):
            return False
        for trial in going:
            trial.rounds.add(work.round(trial.runner, reference and reference.runner, pace), trial.request)
        if not (going := [trial for trial in going if not trial.rounds.are_over]):
            break
        order = [side for side in order if side in going or side is reference]
        order = order[::-1] if number % 2 else shuffler.sample(order, len(order))
    return True


def _take_round(order: Sequence[Side], pace: Any) -> bool:
    turns = {side: side.runner.turn(pace) for side in order}
    while turns:
        for side, turn in list(turns.items()):
            with side.blamed():
                if next(turn, _ENDED) is _ENDED:
                    del turns[side]
            if side.failed:
                return False
    return True
