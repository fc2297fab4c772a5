"""Takes the secrets out of a study whose command an earlier release stored with less masked."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna
from pydantic import TypeAdapter
from sqlalchemy import Engine, text

from tuner._core.named_secrets import MASK
from tuner._core.secrets import masked_command, masked_typed, without_secrets
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of
from tuner._storage.files import write_atomically
from tuner._storage.identity import of_unproven_values

# The keys of the records whose values may repeat what a program printed.
_FREE_TEXT = ("detail", "text", "reason", "log", "failure", "warnings")
_TRIALS = "trial_id IN (SELECT trial_id FROM trials WHERE study_id = :study)"
_TABLES = {
    "study_user_attribute": "study_id = :study",
    "study_system_attribute": "study_id = :study",
    "trial_user_attribute": _TRIALS,
    "trial_system_attribute": _TRIALS,
}


class EarlierSecrets:
    def __init__(self, job_record: dict[str, Any] | None) -> None:
        self._job = TypeAdapter(Job).validate_python(job_record) if job_record else None
        self.values: Collection[str] = replace(self._job, headers=()).secrets() if self._job else ()

    def masked(self, record: Any, key: str = "") -> Any:
        """Other text stays, since a password may well be a word that the records use."""
        if not self.values or not self._job:
            return record
        if isinstance(record, dict):
            # An identity must go on telling the values apart that it showed until now.
            digests = of_unproven_values(self._job) if "workload" in record else {}
            return digests | {name: self.masked(value, name) for name, value in record.items()}
        if isinstance(record, list):
            mask = {"command": masked_command, "tune:typed": masked_typed}.get(key)
            return list(mask(record)) if mask else [self.masked(each, key) for each in record]
        if not isinstance(record, str):
            return record
        if key == "workload":
            return scenario_of(self._job).describe()
        if key == "serve":
            return masked_command([record])[0]
        return without_secrets(record, self.values) if key in _FREE_TEXT else record

    def remove_from_note(self, study: optuna.Study) -> None:
        """The note has the command as a shell takes it, and in lines that may break anywhere."""
        import optuna_dashboard

        note = masked = optuna_dashboard.get_note(study)
        for secret in sorted(self.values, key=len, reverse=True):
            pattern = r"(?:\n  )?".join(map(re.escape, secret.replace("'", "'\"'\"'")))
            masked = re.sub(rf"(?<!\w){pattern}(?!\w)", MASK, masked)
        if masked != note:
            optuna_dashboard.save_note(study, masked)

    def remove_from_database(self, engine: Engine, study_id: int) -> None:
        """Optuna itself cannot change a finished trial."""
        with engine.begin() as connection:
            for table, condition in _TABLES.items():
                select = f"SELECT {table}_id, {table}s.key, value_json FROM {table}s WHERE {condition}"
                for row, key, stored in connection.execute(text(select), {"study": study_id}).all():
                    if (masked := self.masked(record := json.loads(stored), key)) != record:
                        update = f"UPDATE {table}s SET value_json = :value WHERE {table}_id = :row"
                        connection.execute(text(update), {"value": json.dumps(masked), "row": row})
        # SQLite leaves what was overwritten in the file's free pages.
        if engine.dialect.name == "sqlite":
            with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                connection.execute(text("VACUUM"))

    def remove_from_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                before = path.read_text(errors="surrogateescape")
                if (after := self._masked_file(before)) != before:
                    write_atomically(path, after, private=True, executable=os.access(path, os.X_OK))

    def _masked_file(self, content: str) -> str:
        """Of an env file or a launcher, only the comments hold the command."""
        if not content.startswith(("# Study ", "#!/bin/sh\n# Usage")):
            return without_secrets(content, self.values)
        lines = []
        for line in content.splitlines(keepends=True):
            start, mark, record = line.partition("# tune.record: ")
            if mark and not start:
                line = f"{mark}{json.dumps(self.masked(json.loads(record)), separators=(',', ':'))}\n"
            elif line.startswith("# Study "):
                # The command in it may be cut off within a secret.
                line = f"{line.partition(': ')[0]}\n"
            lines.append(line)
        return "".join(lines)
