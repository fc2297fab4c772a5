"""Finds keys, tokens and passwords in a command or a text, by the names that they are given under, and masks them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import unquote

MASK = "***"
# Shorter text turns up in any log by chance.
_SHORTEST_IN_A_LOG = 4
_SHORTEST_VARIABLE = 8

_ALWAYS = re.compile(r"password|passwd|passphrase|secret")
_LAST_WORD = re.compile(
    r"(api|access|private|auth|license)?key|\w*token|pass|pwd|pw|auth|authorization|bearer|credentials?|sig|signature"
)
# After "password", these say where the secret is, and not what it is.
_PLACES = ("file", "path", "dir", "env", "var", "name", "stdin")
# Before "key", "token" or "pass", these make it a part of the model or of its data.
_ORDINARY = {
    *("bos", "eos", "pad", "unk", "sep", "cls", "mask", "start", "end", "stop", "special", "placeholder", "next"),
    *("first", "last", "max", "min", "new", "per", "num", "sort", "group", "label", "text", "input", "output"),
    *("image", "audio", "data", "target", "feature", "column", "index", "primary", "partition", "cache", "dict"),
    *("state", "metric", "checkpoint", "one", "two", "single", "multi", "forward", "backward"),
}
_NAME = r"(?<![\w.-])(?P<name>[A-Za-z_][\w.-]*)"
_QUOTED = r"""(?P<quote>["'])(?P<quoted>(?:\\.|(?!(?P=quote))[^\\])*)(?P=quote)"""
_VALUE = rf"""(?:{_QUOTED}|(?P<plain>[^\s"'&;|]+))"""
_WITHIN_A_WORD = tuple(
    map(
        re.compile,
        (
            r"(?<=://)(?P<name>)[^/\s:]*:(?P<plain>[^/\s]+)(?=@)",
            r"(?:(?<=https://)|(?<=http://))(?P<name>)(?P<plain>[^/\s:@]+)(?=@)",
            # As in a shell's command, a query, a connection string, JSON and a header.
            rf"(?<![\w-])--?(?P<name>[A-Za-z][\w.-]*)(?:=|[ \t]+(?!-)){_VALUE}",
            rf"{_NAME}={_VALUE}",
            rf"""{_NAME}["']\s*:\s*{_QUOTED}""",
            rf"""{_NAME}:[ \t]+(?:(?:Bearer|Basic|Token) +)?(?P<plain>[^\s"',;}}]+)""",
        ),
    )
)
_OPTION = re.compile(r"--?([A-Za-z][\w.-]*)")
_ASSIGNMENT = re.compile(r"[-+]{0,2}([A-Za-z_][\w.-]*)=")
_ANOTHER_OPTION = re.compile(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z]|--", re.DOTALL)
# A placeholder or a shell's variable only says where the secret comes from.
_REFERENCE = re.compile(r"\{\w+\}|\$[A-Z_][A-Z0-9_]*|\$\{\w+(:?\?)?\}|true|false|none", re.IGNORECASE)


class Secret(NamedTuple):
    """Where one stands in its word, and the name that it is given under."""

    start: int
    end: int
    name: str


def is_secret_name(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z][A-Z0-9]*(?![a-z])", name)]
    if not words or words[-1] in _PLACES:
        return False
    if any(map(_ALWAYS.search, words)):
        return True
    return bool(_LAST_WORD.fullmatch(words[-1])) and _ORDINARY.isdisjoint(words[-2:-1])


def secrets_by_word(command: Sequence[str]) -> list[list[Secret]]:
    return [_secrets_in(word, before) for before, word in zip(("", *command), command)]


def masked_command(command: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(_masked, command, secrets_by_word(command)))


def secrets_in(command: Sequence[str]) -> set[str]:
    """Their values, also as a program decodes them from a URL."""
    found = {word[each.start : each.end] for word, own in zip(command, secrets_by_word(command)) for each in own}
    return (found | set(map(unquote, found))) - {MASK}


def secrets_in_environment(variables: Mapping[str, str]) -> set[str]:
    named = secrets_in([f"{name}={text}" for name, text in variables.items() if not text.startswith("/")])
    return {text for text in named if len(text) >= _SHORTEST_VARIABLE}


def without_secrets(text: str, secrets: Collection[str]) -> str:
    """For what a program has printed, which may repeat them anywhere."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK) if len(secret) >= _SHORTEST_IN_A_LOG else text
    return text


def _secrets_in(word: str, before: str) -> list[Secret]:
    option, assignment = _OPTION.fullmatch(before), _ASSIGNMENT.match(word)
    if option and is_secret_name(option[1]) and not _ANOTHER_OPTION.fullmatch(word):
        found = [Secret(0, len(word), option[1])]
    # Without a dash it may begin a shell's command or a connection string, where a space ends the value.
    elif assignment and is_secret_name(assignment[1]) and (word.startswith("-") or " " not in word):
        found = [Secret(assignment.end(), len(word), assignment[1])]
    else:
        found = sorted(_embedded(word), key=lambda each: (each.start, -each.end))
    secrets: list[Secret] = []
    for each in found:
        is_value = each.start < each.end and not _REFERENCE.fullmatch(word[each.start : each.end])
        if is_value and not (secrets and each.start < secrets[-1].end):
            secrets.append(each)
    return secrets


def _embedded(word: str) -> Iterator[Secret]:
    for pattern in _WITHIN_A_WORD:
        at = 0
        while found := pattern.search(word, at):
            value = "plain" if found.groupdict().get("plain") is not None else "quoted"
            is_secret = not found["name"] or is_secret_name(found["name"])
            if is_secret:
                yield Secret(*found.span(value), found["name"] or "password")
            # Another value may hold a secret of its own, as a URL does.
            at = found.end() if is_secret else found.start(value)


def _masked(word: str, secrets: Sequence[Secret]) -> str:
    for each in reversed(secrets):
        word = word[: each.start] + MASK + word[each.end :]
    return word
