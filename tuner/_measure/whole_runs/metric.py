"""Reads a number as people print it, or refuses it. It never guesses."""

import math
import re

from tuner._core.failures import Cause, Failed
from tuner._measure.process.output import Found

_GAPS = "_' \u00a0\u202f\u2009\u2019"
_UNIT = re.compile(r" ?([nuµm]?s|sec|seconds?|min|h|[kKMG]|[kKMG]i?B|it/s|s/it)\b")


def _read_with(text: str, decimal: str) -> float | None:
    separators = re.escape(_GAPS + ("," if decimal == "." else "."))
    whole = rf"[0-9]*|[1-9][0-9]{{0,2}}(?:[{separators}][0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}}"
    found = re.fullmatch(rf"([-+]?)({whole})(?:{re.escape(decimal)}([0-9]*))?([eE][-+]?[0-9]+)?", text)
    if not found or not (found[2] or found[3]):
        return None
    return float(f"{found[1]}{re.sub('[^0-9]', '', found[2]) or 0}.{found[3] or 0}{found[4] or ''}")


def _readings(text: str, decimal_mark: str | None) -> set[float]:
    text = re.sub(r"(?<=\d)[.,]$", "", text.strip().replace("\u2212", "-"))
    by_point, by_comma = _read_with(text, "."), _read_with(text, ",")
    if decimal_mark:
        readings = {by_point if decimal_mark == "point" else by_comma}
    else:
        # Programs print 1.234 for a fraction, so that is taken. 1,234 is as often one as the other.
        readings = {by_point} if by_point is not None and "," not in text else {by_point, by_comma}
    return {reading for reading in readings if reading is not None}


def read_metric(found: Found, decimal_mark: str | None) -> float:
    before = re.findall(r"(?:(?<![\w-])-|[0-9][0-9.,]*(?:[eE][-+]?)?|(?<![\w.])\.)?\Z", found.before)[0]
    after = re.findall(r"\A(?:[.,_']?[0-9]+)*(?:[eE][-+]?[0-9]+)?", found.after)[0]
    around = before + found.text + after
    if around != found.text and _readings(around, decimal_mark):
        raise Failed(Cause.INPUT, f"--metric captured {found.text!r}, which is only part of the number {around!r}")
    if minutes := re.search(r"\b\d+[mh:]\Z", found.before):
        raise Failed(
            Cause.INPUT, f"--metric captured {found.text!r}, which is only part of {minutes[0] + found.text!r}"
        )
    readings = _readings(found.text, decimal_mark)
    if len(readings) > 1:
        raise Failed(
            Cause.INPUT, f"the metric {found.text!r} can be read in two ways; pass --decimal-mark point or comma"
        )
    if not readings:
        raise Failed(Cause.METRIC, f"the metric {found.text[:80]!r} is not a number")
    value = readings.pop()
    if not 0 < value < math.inf:
        raise Failed(
            Cause.METRIC, f"the metric {found.text!r} is not a positive number, so it cannot be a time or a rate"
        )
    return value


def unit_of(found: Found) -> str:
    """A unit that the pattern did not pin down: 900 ms must not lose to 1.2 s."""
    unit = _UNIT.match(found.after)
    return unit[1] if unit else ""
