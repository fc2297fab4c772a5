"""Brings what earlier formats stored into today's form.

Format 1 kept a study's records in system attributes, which the dashboard's Rename drops, and warnings as plain text.
Format 2 kept only the pairs that followed the latest trial, without their purpose. Neither says which of a space's
settings the user named. Up to format 3, the claim for a script could be an estimate, or be of its first steps alone,
and a result had fields for the best settings in fp32, with the same text and with other text.
"""

from typing import Any

from tuner._core.warnings import WarningKind
from tuner._measure.interface import Purpose
from tuner._space.values import changes

FORMAT = 4
_CLAIMS, _EARLIER = ("claim", "check"), {"purpose": Purpose.EARLIER.value}
_ALTERNATIVES = {
    "best_fp32": "Best in full precision (fp32)",
    "best_same_text": "Best with identical text",
    "other_text": "Not exported, since it may change the text",
}
_FORMAT_1_RECORDS = ("tune:identity", "tune:job", "tune:used", "tune:result")


def records_of(user_attrs: dict[str, Any], system_attrs: dict[str, Any]) -> dict[str, Any]:
    """A study's records, from any format. Resuming it stores them so."""
    records = {key: system_attrs[key] for key in _FORMAT_1_RECORDS if key in system_attrs} | user_attrs
    if isinstance(old := records.get("tune:pairs"), dict):
        records["tune:pairs"] = [_pair(pair, old["trials"]) for pair in old["pairs"]]
    if (
        records.get("tune_format") in (2, 3)
        and isinstance(job := records.get("tune:job"), dict)
        and job["mode"] == "steps"
    ):
        pairs = records.get("tune:pairs", [])
        records["tune:pairs"] = [pair | _EARLIER if pair["purpose"] in _CLAIMS else pair for pair in pairs]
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
    return _result(record) if "baseline_sample" in record and "other_answers" not in record else record


def _result(old: dict[str, Any]) -> dict[str, Any]:
    """A script's result is open again, so that resuming its study confirms it on the job itself."""
    findings = [f"{what}: {_alternative(old[key], old)}." for key, what in _ALTERNATIVES.items() if old.get(key)]
    if old["job"]["mode"] != "steps":
        return old | {"earlier_findings": findings}
    counting = (old["winner"] and old["winner"]["sample"].get("counting")) or {}
    basis = "estimated for the whole job" if counting.get("length") else "measured in its first steps"
    if counting.get("whole_runs"):
        basis = "measured from start to exit"
    elif counting.get("step_speedup"):
        findings.append(f"Its warm steps alone were {counting['step_speedup']:.2f}x as fast.")
    return old | {"earlier_findings": findings, "earlier_basis": f"{basis} by an earlier release", "is_final": False}


def _alternative(old: dict[str, Any], result: dict[str, Any]) -> str:
    return f"{old['speedup']['estimate']:.2f}x, with {changes(old['settings'], result['baseline']['settings'])}"
