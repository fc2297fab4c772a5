"""Makes optuna-dashboard a full view of a study: its note, figures and artifacts."""

import re
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import optuna
import optuna_dashboard
from optuna.artifacts import FileSystemArtifactStore, get_all_artifact_meta, upload_artifact

from tuner._report import wording
from tuner._report.figures import study_figures
from tuner._results.result import Result, Trial
from tuner._storage.files import STUDIES
from tuner._storage.store import Store

_TRUST = (
    "**Trust this note.** The dashboard's best trial is the luckiest single measurement, may break a limit, and was "
    "never confirmed. Its importance chart is fitted to the search's uneven sample; the gains above were each measured."
)


def artifact_store() -> FileSystemArtifactStore:
    folder = STUDIES / ".artifacts"
    folder.mkdir(parents=True, exist_ok=True)
    return FileSystemArtifactStore(folder)


def attach_log(trial: optuna.Trial, log: Path) -> None:
    """Optuna takes a trial's artifacts only while it is running."""
    upload_artifact(artifact_store=artifact_store(), file_path=str(log), study_or_trial=trial, mimetype="text/plain")


def publish(store: Store, result: Result, trials: Sequence[Trial], env_file: Path) -> None:
    study, text = store.study, note(result)
    earlier = [meta for meta in store.call(lambda: get_all_artifact_meta(study)) if meta.filename == env_file.name]
    # The dashboard's Rename keeps the note, but neither figures nor artifacts.
    if earlier and store.call(lambda: optuna_dashboard.get_note(study)) == text:
        return
    for name, figure in study_figures(result, trials).items():
        store.call(partial(optuna_dashboard.save_plotly_graph_object, study, figure, graph_object_id=name))
    artifacts = artifact_store()
    # An artifact cannot be taken off a study, so an outdated best.env is given the new contents.
    for meta in earlier:
        with env_file.open("rb") as file:
            artifacts.write(meta.artifact_id, file)
    if not earlier:
        store.call(
            lambda: upload_artifact(
                artifact_store=artifacts, file_path=str(env_file), study_or_trial=study, mimetype="text/plain"
            )
        )
    store.call(lambda: optuna_dashboard.save_note(study, text))


def note(result: Result) -> str:
    """Whatever may hold a user's text goes in a code block, where Markdown, HTML and formulas are inert."""
    header, rows = wording.comparison(result)
    parts = [f"## {wording.headline(result)}"]
    if result.effects:
        parts.append(_verbatim(_aligned([wording.EFFECT_HEADER, *wording.effect_rows(result)])))
    if backends := wording.backend_rows(result):
        parts.append(_verbatim(_aligned([wording.BACKEND_HEADER, *backends])))
    remarks = [
        result.scenario.describe(),
        *wording.findings(result),
        *(f"warning: {warning}" for warning in result.warnings),
    ]
    return "\n\n".join(
        [*parts, _TRUST, _verbatim(_aligned([header, *rows])), _verbatim("\n".join(map(_wrapped, remarks)))]
    )


def _wrapped(line: str) -> str:
    return textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False)


def _aligned(rows: wording.Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _verbatim(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
