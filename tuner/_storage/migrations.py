"""Reads what earlier formats stored.

Format 1 kept a study's records in system attributes, which the dashboard's Rename drops, and warnings as plain text.
"""

from typing import Any

from tuner._core.warnings import WarningKind

FORMAT = 2
_FORMAT_1_RECORDS = ("tune:identity", "tune:job", "tune:used", "tune:result")


def records_of(user_attrs: dict[str, Any], system_attrs: dict[str, Any]) -> dict[str, Any]:
    return {key: system_attrs[key] for key in _FORMAT_1_RECORDS if key in system_attrs} | user_attrs


def upgraded(record: Any) -> Any:
    """A trial or a result in today's form. Optuna cannot change a finished trial, so this is done at each read."""
    if not isinstance(record, dict):
        return record
    record = {key: upgraded(value) for key, value in record.items()}
    if isinstance(record.get("warnings"), list):
        record["warnings"] = [
            {"kind": WarningKind.UNCLASSIFIED, "text": warning} if isinstance(warning, str) else warning
            for warning in record["warnings"]
        ]
    return record
