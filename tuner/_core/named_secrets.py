"""Finds the keys, tokens and passwords that a name gives away, so that the text around them can stay readable.

What it finds is part of a stored study's identity, so it must not change. `harmless.py` judges all that it leaves.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

MASK = "***"

# These match the end of a name, whose words are in lower case and joined by dashes.
_SURE = re.compile(
    r"(password|passwd|passphrase|secret)(-\w+)*$|(^|-)(authorization|bearer)$|^token$"
    r"|(^|-)(api|access|private|auth|license|hf|hub|wandb|openai|github|session|refresh|security)-?(key|token)s?$"
)
_DOUBTFUL = re.compile(r"(^|-)(key|\w*token|pass|password|secret|pwd|pw|auth|credentials?|sig|signature)$")
# These say where a secret is or what it is like, and not what it is.
ABOUT_ONE = re.compile(r"-(file|path|dir|env|var|name|stdin|size|length|count)$")
SWITCH = re.compile(r"(no|use|with|enable|disable|skip)-")
# Under a doubtful name, as in --sort-key length or --eos-token '</s>', no secret looks like this.
_ORDINARY_VALUE = re.compile(r"[a-z_.:/-]{1,14}|[\d.-]{1,6}|<.*>|\[.*\]|[^\w*]{1,4}")
_NAME = r"(?<![\w.-])(?P<name>[A-Za-z_][\w.-]*)"
_QUOTED = r"""(?P<quote>["'])(?P<quoted>(?:\\.|(?!(?P=quote))[^\\])*)(?P=quote)"""
_VALUE = rf"""(?:{_QUOTED}|(?P<plain>(?:(?!,[\w.-]+=)[^\s"'&;|])+))"""
_WITHIN_A_WORD = tuple(
    map(
        re.compile,
        (
            r"(?<=://)(?P<name>)[^/\s:]*:(?!\d+[/?])(?P<plain>[^/\s]+|[^\s@]+)(?=@)",
            r"(?:https?|rediss?)://(?P<name>)(?P<plain>[^/\s:@]+)(?=@)",
            r"(?<![\w:/])(?P<name>)\w+:(?P<plain>[^/\s]+)(?=@(?:tcp|unix)\()",
            # As in a shell's command, a query, a connection string, JSON and a header.
            rf"(?<![\w-])--?(?P<name>[A-Za-z][\w.-]*)(?:=|[ \t]+(?!-)){_VALUE}",
            rf"{_NAME}={_VALUE}",
            rf"""{_NAME}["']\s*:\s*{_QUOTED}""",
            rf"""(?:^|["'{{,]\s*){_NAME}:[ \t]+(?:(?i:bearer|basic|token|apikey) +)?(?P<plain>[^\s"',;}}]+)""",
            r"""(?<![\w./-])(?P<name>[A-Z]\w*(?:-\w+)+|Authorization):(?:[A-Za-z]+ +)?(?P<plain>[^\s"']+)""",
        ),
    )
)
# Some programs take a setting as two words, such as db.password and its value.
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*|[A-Za-z][\w.]*[._](?i:key|token|password|secret)")
_NEXT_ASSIGNMENT = re.compile(r",[\w.-]+=(?!=|$)|\Z")
_ASSIGNMENT = re.compile(r"[-+]{0,2}([A-Za-z_][\w.-]*)=")
_ANOTHER_OPTION = re.compile(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z]|--", re.DOTALL)
# A placeholder or a shell's variable only says where the secret comes from.
REFERENCE = re.compile(r"\{\w+\}|\$[A-Z_][A-Z0-9_]*|\$\{\w+(:?\?)?\}|(\$\(|`)[a-z<].*|(?i:true|false|none)")


class Secret(NamedTuple):
    """Where one stands in its word, and the name that it is given under."""

    start: int
    end: int
    name: str


def named_secrets(command: Sequence[str]) -> list[list[Secret]]:
    found, before = [], ""
    for word in command:
        found.append(_secrets_in(word, before))
        # An option such as --api-keys takes several words.
        goes_on = _OPTION.fullmatch(before) and before.endswith("s") and is_sure(before) and not word.startswith("-")
        before = before if goes_on else word
    return found


def plain_name(name: str) -> str:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return "-".join(words).lower().removesuffix("-value")


def is_sure(name: str) -> bool:
    plain = plain_name(name)
    return bool(_SURE.search(plain)) and not (ABOUT_ONE.search(plain) or SWITCH.match(plain))


def _is_secret(name: str, value: str) -> bool:
    if not value or REFERENCE.fullmatch(value):
        return False
    return is_sure(name) or bool(_DOUBTFUL.search(plain_name(name)) and not _ORDINARY_VALUE.fullmatch(value))


def _secrets_in(word: str, before: str) -> list[Secret]:
    if _OPTION.fullmatch(before) and not _ANOTHER_OPTION.fullmatch(word) and _is_secret(before, word):
        return [Secret(0, len(word), before.lstrip("-"))]
    found = list(_embedded(word))
    # Otherwise it may begin a shell's command or a connection string, where a space ends the value.
    is_one_value = " " not in word or word.startswith("-") or before == "env" or _ASSIGNMENT.match(before)
    if is_one_value and (assignment := _ASSIGNMENT.match(word)):
        end = next(_NEXT_ASSIGNMENT.finditer(word, assignment.end())).start()
        if _is_secret(assignment[1], word[assignment.end() : end]):
            found.append(Secret(assignment.end(), end, assignment[1]))
    secrets: list[Secret] = []
    for each in sorted(found, key=lambda each: (each.start, -each.end)):
        if not secrets or each.start >= secrets[-1].end:
            secrets.append(each)
    return secrets


def _embedded(word: str) -> Iterator[Secret]:
    for pattern in _WITHIN_A_WORD:
        at = 0
        while found := pattern.search(word, at):
            value = "plain" if found.groupdict().get("plain") is not None else "quoted"
            name = found["name"] or "password"
            if is_secret := _is_secret(name, found[value]):
                yield Secret(*found.span(value), name)
            # Another value may hold a secret of its own, as a URL does.
            at = found.end() if is_secret else found.start(value)


def masked_word(word: str, secrets: Sequence[Secret]) -> str:
    for each in reversed(secrets):
        word = word[: each.start] + MASK + word[each.end :]
    return word
