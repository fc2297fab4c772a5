"""Says whether the answers are the baseline's, and offers faster settings whose answers are not."""

from collections.abc import Iterator
from pathlib import Path

from tuner._deploy.study_files import OTHER_FILE
from tuner._report.counting import start_cost
from tuner._results.result import Result
from tuner._space.values import changes
from tuner._storage.files import study_folder


def other_file(result: Result) -> Path:
    return study_folder(result.filed_as) / OTHER_FILE


def about_other_answers(result: Result) -> Iterator[str]:
    if (other := result.other_answers) is None:
        return
    measured, sample = other.measured, other.measured.sample
    named = changes(measured.settings, result.baseline.settings)
    yield f"With other answers: {measured.speedup}, by {named}. {start_cost(measured) or ''}".rstrip()
    if sample.error is None:
        error = "Its answers could not be compared with the baseline's."
    else:
        error = f"Its {'losses' if sample.training else 'outputs'} moved {sample.error:.2%} from the baseline's."
    if sample.same_text is not None:
        error += " Its text was the same here, and may differ elsewhere." if sample.same_text else " Its text differs."
    yield f"{error} If that will do, use {other_file(result)} in place of best.env."


def about_the_text(result: Result) -> Iterator[str]:
    sample = result.sample
    if not result.winner or sample.same_text is None:
        return
    if not sample.same_text:
        yield "The text is NOT identical to the baseline's."
        if where := sample.applied.get("text differs"):
            yield f"It had parted from the baseline's {where}."
    elif sample.counting and sample.error is None:
        yield "The text could not be compared with the baseline's."
    else:
        yield "The text is identical to the baseline's, for every input that was checked."
