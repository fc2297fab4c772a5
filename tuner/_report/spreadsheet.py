"""A row for each trial."""

import re
from collections.abc import Sequence

import pandas as pd

from tuner._core.objectives import Objective
from tuner._results.columns import columns
from tuner._results.result import Trial
from tuner._space.values import as_number


def _as_text(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) and as_number(value) is None
    return f"'{value}" if is_formula else value


def render_csv(objective: Objective, trials: Sequence[Trial]) -> str:
    rows = []
    for trial in trials:
        row: dict[str, object] = {
            "trial": trial.number,
            "state": trial.state,
            "seconds": round(trial.seconds, 2),
            "failure": None,
        }
        row |= {name: value for name, value in columns(trial, objective).items() if name != "applied"}
        row |= {f"{name}_setting" if name in row else name: value for name, value in trial.settings.items()}
        rows.append({name: _as_text(value) for name, value in row.items()})
    return str(pd.DataFrame(rows, dtype=object).to_csv(index=False))
