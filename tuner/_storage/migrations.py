"""Brings what earlier formats stored into today's form.

Format 1 kept a study's records in system attributes, which the dashboard's Rename drops, and warnings as plain text.
Format 2 kept only the pairs that followed the latest trial, without their purpose. Neither says which of a space's
settings the user named.
"""

from typing import Any

from tuner._core.warnings import WarningKind
from tuner._measure.interface import Purpose

FORMAT = 3
_FORMAT_1_RECORDS = ("tune:identity", "tune:job", "tune:used", "tune:result")


def records_of(user_attrs: dict[str, Any], system_attrs: dict[str, Any]) -> dict[str, Any]:
    """A study's records, from any format. Resuming it stores them so."""
    records = {key: system_attrs[key] for key in _FORMAT_1_RECORDS if key in system_attrs} | user_attrs
    if isinstance(old := records.get("tune:pairs"), dict):
        records["tune:pairs"] = [_pair(pair, old["trials"]) for pair in old["pairs"]]
    return records


def _pair(old: dict[str, Any], trials: int) -> dict[str, Any]:
    whole = old.get("whole", False)
    purpose = Purpose.CHOICE if old["sliced"] and not whole else Purpose.CLAIM
    measurement = old["measurement"] | {"seconds": old["seconds"]}
    return old | {"purpose": purpose.value, "whole": whole, "measurement": measurement, "after_trials": trials}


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
