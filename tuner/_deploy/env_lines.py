"""Reads the lines of an env file as people edit them. What a shell would read differently is refused."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from tuner._core.errors import InputError
from tuner._space.text import is_text

_LINE = re.compile(
    r"""(?:export\s+)?(?P<name>[A-Za-z_]\w*)\s*=(?:\s*'(?P<single>[^']*)'|\s*"(?P<double>(?:[^"\\]|\\.)*)"|(?!\s*['"])(?P<bare>.*?))"""
    r"(?:\s+#.*)?"
)
_LITERALLY = "tune expands nothing. Write the whole value, in single quotes if it is meant as it stands"


@dataclass
class Lines:
    variables: dict[str, str] = field(default_factory=dict)
    numbers: dict[str, int] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)

    def error(self, name: str, problem: object) -> InputError:
        return InputError(f"line {self.numbers[name]}, {name}: {problem}")


def parse(text: str) -> Lines:
    lines, exact = Lines(), Lines()
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if comment := re.fullmatch(r"#\s*tune\.(exact|record):(.*)", line):
            if (content := _comment(comment[1], comment[2])) is None:
                raise InputError(f"line {number}, tune.{comment[1]}, is damaged. Export the file again.")
            if comment[1] == "record":
                lines.record = content
            else:
                exact = Lines(content, dict.fromkeys(content, number))
        elif line and not line.startswith("#"):
            name, lines.variables[name] = _assignment(line, number)
            lines.numbers[name] = number
    return Lines(exact.variables | lines.variables, exact.numbers | lines.numbers, lines.record)


def _comment(kind: str, text: str) -> dict[str, Any] | None:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(content, dict):
        return None
    if kind == "record":
        is_whole = all(isinstance(content.get(part, {}), dict) for part in ("settings", "host"))
    else:
        is_whole = all(name.isidentifier() and isinstance(v, str) and "\0" not in v for name, v in content.items())
    return content if is_whole else None


def _assignment(line: str, number: int) -> tuple[str, str]:
    found = _LINE.fullmatch(line)
    if not found or "\0" in line:
        raise InputError(f"line {number} is not one NAME=value: {line[:80]!r}")
    name, single, double, bare = found.groups()
    if not is_text(single or double or bare or ""):
        raise InputError(f"line {number} is not UTF-8. Save the file as UTF-8.")
    if single is not None:
        return name, single
    if re.search("[$`]", re.sub(r"\\.", "", double) if bare is None else bare) or (bare or "").startswith("~"):
        raise InputError(f"line {number} has a $, ` or ~ that a shell would expand, but {_LITERALLY}.")
    if bare is None:
        return name, re.sub(r'\\([\\"$`])', r"\1", double)
    if re.search(r"[\s;][A-Za-z_]\w*=|[;\\]$", bare):
        raise InputError(f"line {number} goes on after its value. Give each variable a line of its own, or quote it.")
    if bare.strip()[:1] in ("\u2018", "\u201c"):
        raise InputError(f"line {number} has typographic quotes. Use plain ones.")
    return name, bare.strip()
