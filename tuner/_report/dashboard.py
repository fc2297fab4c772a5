"""Makes optuna-dashboard a full view of a study: its note, figures and artifacts."""

import contextlib
import io
import re
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import optuna
import optuna_dashboard
from optuna.artifacts import FileSystemArtifactStore, get_all_artifact_meta, upload_artifact
from optuna.artifacts.exceptions import ArtifactNotFound

from tuner._report import wording
from tuner._report.deploying import costs, deploy_command, line_to_add
from tuner._report.figures import study_figures
from tuner._report.unfinished import so_far
from tuner._results.result import Result, Trial
from tuner._storage.database import Database
from tuner._storage.files import ARTIFACTS, keep_to_owner, study_folder
from tuner._storage.store import Store

# A longer line of a code block would widen the whole note.
_WIDTH = 90
_TRUST = (
    "**Trust this note.** The dashboard's best trial is the luckiest single measurement, may break a limit, and was "
    "never confirmed. Its importance chart is fitted to the search's uneven sample."
)


def artifact_store() -> FileSystemArtifactStore:
    ARTIFACTS.mkdir(parents=True, exist_ok=True)
    keep_to_owner(ARTIFACTS)
    return FileSystemArtifactStore(ARTIFACTS)


class AllArtifacts(FileSystemArtifactStore):
    """The studies of one database may have been run from several folders, none of them this one."""

    def __init__(self, folders: Sequence[Path]) -> None:
        present = [folder for folder in folders if folder.is_dir()]
        super().__init__(present[0] if present else ARTIFACTS)
        self._folders = present

    @classmethod
    def of(cls, database: Database) -> "AllArtifacts":
        beside = [Path(str(database.storage.engine.url.database)).with_name(ARTIFACTS.name)] * database.is_file
        return cls([ARTIFACTS, *beside, *(folder / ARTIFACTS for folder in Store.folders_of_all(database))])

    def open_reader(self, artifact_id: str) -> BinaryIO:
        for folder in self._folders:
            with contextlib.suppress(ArtifactNotFound):
                return FileSystemArtifactStore(folder).open_reader(artifact_id)
        return io.BytesIO(b"This file is in studies/.artifacts on the machine that ran the study.\n")


def attach_log(trial: optuna.Trial, log: Path) -> None:
    """Optuna takes a trial's artifacts only while it is running."""
    upload_artifact(artifact_store=artifact_store(), file_path=str(log), study_or_trial=trial, mimetype="text/plain")


def publish(store: Store, result: Result, trials: Sequence[Trial], env_file: Path) -> None:
    study, text = store.study, note(result, trials)
    store.point_to_the_note(wording.headline(result))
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


def publish_so_far(store: Store) -> None:
    """The dashboard leads to the note, which must therefore say something before there is a result."""
    if store.result() is None:
        *lines, last = so_far(store)
        text = "## This study has not ended\n\n" + _verbatim("\n".join(map(_wrapped, lines)) + "\n" + _continued(last))
        store.call(lambda: optuna_dashboard.save_note(store.study, text))


def note(result: Result, trials: Sequence[Trial]) -> str:
    """Whatever may hold a user's text goes in a code block, where Markdown, HTML and formulas are inert."""
    header, rows = wording.comparison(result)
    parts = [f"## {wording.headline(result)}"]
    if result.effects:
        parts.append(_verbatim(_aligned([wording.EFFECT_HEADER, *wording.effect_rows(result)])))
    if result.winner:
        if line := line_to_add(result):
            parts += ["Add this line to your program, after `import tuner`:", _verbatim(line)]
        # The dashboard may be served from anywhere.
        env_file = Path(result.job.folder) / study_folder(result.filed_as) / "best.env"
        parts.append(_verbatim(_continued(deploy_command(result, env_file))))
        parts.append(_verbatim(_aligned(costs(result))))
    if backends := wording.backend_rows(result):
        parts += [wording.BACKEND_LEGEND, _verbatim(_aligned([wording.BACKEND_HEADER, *backends]))]
    if best := wording.best_trial_rows(trials):
        parts += [
            "The best trials, each measured once beside the baseline:",
            _verbatim(_aligned([wording.TRIAL_HEADER, *best])),
        ]
    remarks = [
        result.scenario.describe(),
        *wording.findings(result),
        *(f"warning: {warning}" for warning in result.warnings),
    ]
    return "\n\n".join(
        [*parts, _TRUST, _verbatim(_aligned([header, *rows])), _verbatim("\n".join(map(_wrapped, remarks)))]
    )


def _wrapped(line: str) -> str:
    return textwrap.fill(line, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _continued(command: str) -> str:
    """On several lines, which a shell reads as one."""
    lines = [""]
    for word in re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", command):
        if lines[-1] and len(lines[-1]) + len(word) >= _WIDTH - 4:
            lines.append("")
        lines[-1] += f" {word}" if lines[-1] else word
    return " \\\n  ".join(lines)


def _aligned(rows: wording.Rows) -> str:
    """A last cell that would make its line too long goes on the next."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        start = "  ".join(map(str.ljust, cells, widths))
        if len(start) + 2 + len(last) <= _WIDTH:
            lines.append(f"{start}  {last}".rstrip())
        else:
            lines += filter(str.strip, map(_wrapped, (start.rstrip(), f"  {last}")))
    return "\n".join(lines)


def _verbatim(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
