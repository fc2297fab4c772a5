"""Says whether generated text is the baseline's."""

from collections.abc import Iterator

from tuner._results.result import Result
from tuner._space.values import changes


def about_the_text(result: Result) -> Iterator[str]:
    yield from _about_the_export(result)
    if other := result.other_text:
        gain = other.speedup if other.pairs else f"{other.speedup.estimate:.2f}x in one trial"
        how = "changes" if other.sample.same_text is False else "may change"
        named = changes(other.settings, result.baseline.settings)
        yield f"Not exported, since it {how} the greedy text: {gain}, with {named}."
        if where := other.sample.applied.get("text differs"):
            yield f"Its text had parted from the baseline's {where}."
        yield "To allow that, name the dtype with --set, or give --tolerance."


def _about_the_export(result: Result) -> Iterator[str]:
    if not result.winner or result.sample.same_text is None:
        return
    if result.sample.same_text:
        yield "Greedy text is identical to the baseline's, for every prompt that was checked."
        return
    yield "Greedy text is NOT identical to the baseline's."
    if where := result.sample.applied.get("text differs"):
        yield f"It had parted from the baseline's {where}."
    if (same := result.best_same_text) is None:
        yield "There was no time to confirm the best settings with identical text."
    elif same.pairs:
        yield f"Best with identical text: {same.speedup}, with {changes(same.settings, result.baseline.settings)}."
    else:
        yield "No faster settings gave identical text."
