"""Has sentence-transformers take its batches in an even mix, so that any stretch of a long call is typical of it.

It sorts its inputs by length and starts with the longest. Here it gets the same batches in another order, and since
it undoes whatever order it was given, it returns the same results.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

# Steps of the golden ratio spread any run of picks evenly.
_GOLDEN = 0.6180339887498949
# The variable that is about to take the order. Where a later version has none, its order stays as it is.
_ORDER = "length_sorted_idx"


def in_an_even_mix(order: Any, batch: int) -> Any:
    """A last batch that is not full stays last."""
    full = len(order) // batch
    keys = [(0.5 + pick * _GOLDEN) % 1 for pick in range(full)]
    rank_of = {pick: rank for rank, pick in enumerate(sorted(range(full), key=keys.__getitem__))}
    places = [rank_of[pick] * batch + row for pick in range(full) for row in range(batch)]
    return order[[*places, *range(full * batch, len(order))]]


def patch() -> None:
    numpy: Any = sys.modules.get("numpy")
    if numpy is None:
        return
    original = numpy.argsort

    @functools.wraps(original)
    def argsort(values: Any, *args: Any, **kwargs: Any) -> Any:
        order, caller = original(values, *args, **kwargs), sys._getframe(1)
        if type(values) is not list or not caller.f_globals.get("__name__", "").startswith("sentence_transformers."):
            return order
        batch = caller.f_locals.get("batch_size")
        is_first_sort = _ORDER in caller.f_code.co_varnames and _ORDER not in caller.f_locals
        return in_an_even_mix(order, batch) if is_first_sort and isinstance(batch, int) and len(order) else order

    numpy.argsort = argsort
