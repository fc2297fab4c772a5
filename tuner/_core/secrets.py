"""Masks every value in a command that is not plainly harmless, and takes those values out of what a program prints."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote

from tuner._core.harmless import is_harmless, is_readable, means_a_password, names_the_next, suggests_a_secret
from tuner._core.named_secrets import MASK, Secret, is_sure, masked_word, named_secrets

# Shorter text turns up in any log by chance.
_SHORTEST_IN_A_LOG = 4
_SHORTEST_VARIABLE = 8
# No longer value is a word, a path or a name, and judging one would take time.
_LONGEST_VALUE = 4096
_OPTION = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z][A-Za-z_-]*|-[A-Za-z]{1,2}\d{1,4}")
# What stands before a value within one word, as in --rate=1, rate=1 and -r1.
_NAMED = re.compile(r"[-+~]{0,2}([A-Za-z_][\w.-]*)=(?!=|$)|-([A-Za-z])(?=.)")
_INTERPRETER = re.compile(r"(ba|da|z|k|a)?sh|python[\d.]*")
_QUOTED = r""""(?:\\.|[^"\\])*"|'[^']*'"""
# A word as a shell takes it, and the parts of one between its quotes.
_SHELL_WORD = re.compile(rf"""(?:{_QUOTED}|\\[^\n]|&(?=\w+=)|[^\s"'\\;&|<>()`,])+""", re.DOTALL)
_PART = re.compile(rf"""{_QUOTED}|[^"']+""", re.DOTALL)
# These take a user's name and then the password.
_TAKES_TWO = re.compile("(?i:auth|login|creds|credentials)$")
_TAKES_MANY = re.compile("(?i:passwords|secrets)$")


def secrets_by_word(command: Sequence[str]) -> list[list[Secret]]:
    """A value that its name gives away is masked alone, if the rest of its word is then harmless."""
    found = []
    for named, others in zip(named_secrets(command), _unproven(command)):
        kept = [each for each in named if not any(o.start < each.end and each.start < o.end for o in others)]
        found.append(sorted([*kept, *others]))
    return found


def masked_command(command: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(masked_word, command, secrets_by_word(command)))


def masked_names(command: Sequence[str]) -> list[str]:
    """What a user would call each masked value."""
    names = [
        f"the value of {each.name}" if each.name else f"argument {index}"
        for index, own in enumerate(secrets_by_word(command))
        for each in own
    ]
    return list(dict.fromkeys(names))


def masked_by_name(words: Sequence[str]) -> tuple[str, ...]:
    """For words whose meaning is known, such as tune's own options."""
    return tuple(map(masked_word, words, named_secrets(words)))


def masked_typed(typed: Sequence[str]) -> tuple[str, ...]:
    """tune's own arguments, of which only a server's URL is the user's free text, and then the command."""
    split = typed.index("--") if "--" in typed else len(typed)
    own = [
        masked_command([word])[0] if before == "--serve" or word.startswith("--serve=") else word
        for before, word in zip(["", *typed], masked_by_name(typed[:split]))
    ]
    return (*own, *typed[split : split + 1], *masked_command(typed[split + 1 :]))


def secrets_in(command: Sequence[str]) -> set[str]:
    """Their values, also as a program decodes them from a URL, and the telling parts that it may take out of them."""
    whole = {value for _, value in _values(command, _unproven(command))}
    parts = {part for value in whole for part in _telling_parts(value)}
    found = whole | parts | {value for _, value in _values(command, named_secrets(command))}
    return (found | set(map(unquote, found))) - {MASK}


def doubtful_secrets_in(command: Sequence[str]) -> list[str]:
    """The masked values whose names, such as --obs-key, leave open whether they are secrets."""
    return [value for name, value in _values(command, named_secrets(command)) if not is_sure(name)]


def unproven_values_in(command: Sequence[str]) -> list[str]:
    """The values that are masked only because they are not plainly harmless, without the secrets named within them."""
    words = masked_by_name(command)
    return [value for name, value in _values(words, _unproven(words)) if not means_a_password(name)]


def holds_a_secret(name: str, value: str) -> bool:
    """Whether a variable is sure to hold one."""
    is_named = any(is_sure(each.name) for each in named_secrets(["env", f"{name}={value}"])[1])
    is_password = means_a_password(name) and not is_harmless(name, value) and not value.startswith("/")
    return (is_named or is_password) and len(value) >= _SHORTEST_VARIABLE


def secrets_in_environment(variables: Mapping[str, str]) -> set[str]:
    words = [f"{name}={text}" for name, text in variables.items() if not text.startswith("/")]
    found = {value for _, value in _values(words, named_secrets(words))}
    found |= {text for name, text in variables.items() if means_a_password(name) and holds_a_secret(name, text)}
    return {text for text in found | set(map(unquote, found)) if len(text) >= _SHORTEST_VARIABLE}


def without_secrets(text: str, secrets: Collection[str]) -> str:
    """For what a program has printed, which may repeat them anywhere."""
    for secret in sorted(secrets, key=len, reverse=True):
        if secret.isalpha() and _SHORTEST_IN_A_LOG <= len(secret) < _SHORTEST_VARIABLE:
            # A short word is also part of other words.
            text = re.sub(rf"(?<![^\W\d_]){secret}(?![^\W\d_])", MASK, text)
        elif len(secret) >= _SHORTEST_IN_A_LOG:
            text = text.replace(secret, MASK)
    return text


def _telling_parts(value: str) -> Iterator[str]:
    parts = re.findall(r"""[^\s"'/:@?&=,;{}]+""", value)
    yield from (part for name, part in zip(["", *parts], parts) if not is_harmless(name, part))
    if login := re.fullmatch(r"[\w.@-]+:([^/\s]+)", value):
        yield login[1]


def _values(words: Sequence[str], secrets: Iterable[Sequence[Secret]]) -> list[tuple[str, str]]:
    return [(each.name, word[each.start : each.end]) for word, own in zip(words, secrets) for each in own]


def _unproven(command: Sequence[str]) -> Iterator[list[Secret]]:
    """For each word, what is not plainly harmless even once its named secrets are masked."""
    has_interpreter = False
    for index, (word, name, named) in enumerate(zip(command, _names_of(command), named_secrets(command))):
        is_script = index == 0 or (has_interpreter and re.fullmatch("-[a-z]*c", command[index - 1]))
        has_interpreter |= bool(_INTERPRETER.fullmatch(os.path.basename(word)))
        if is_script and len(word) <= _LONGEST_VALUE and re.search(r"[\s;(]", word) and not is_harmless("", word):
            yield list(_in_script(word, 0, len(word), named))
        else:
            yield list(_in_word(word, 0, len(word), name, named))


def _names_of(words: Sequence[str]) -> Iterator[str]:
    """For each word, the name that the words before it give it."""
    name, left = "", 0
    for word in words:
        yield name
        if (
            _OPTION.fullmatch(word)
            or re.fullmatch(r"[\w.-]+=", word)
            or (not suggests_a_secret(name) and names_the_next(word))
        ):
            name = word.strip("-=")
            left = 2 if _TAKES_TWO.search(name) else len(words) if _TAKES_MANY.search(name) else 1
        elif (left := left - 1) <= 0 or word.startswith("--"):
            name = ""


def _in_word(text: str, start: int, end: int, name: str, named: Sequence[Secret]) -> Iterator[Secret]:
    word = text[start:end]
    if word == "--" or (_OPTION.fullmatch(word) and is_readable(word)):
        return
    # Several assignments in one word may be harmless once the secrets among them are masked.
    is_list = not re.match(r"[-+]|\w+\.[\w.]+=", word) or "://" in word
    if (
        is_list
        and any(start < each.start < end for each in named)
        and is_harmless(name, _shown(text, start, end, named))
    ):
        return
    if (before := _NAMED.match(word)) and is_readable(before[1] or before[2]) and not _is_value_of(name, word):
        name, start = before[1] or before[2], start + before.end()
    if any(each.start <= start and end <= each.end for each in named):
        return
    value = _shown(text, start, end, named)
    if value == MASK or len(value) > _LONGEST_VALUE or not is_harmless(name, value):
        yield Secret(start, end, name)


def _shown(text: str, start: int, end: int, named: Sequence[Secret]) -> str:
    inside = [Secret(x.start - start, x.end - start, x.name) for x in named if start <= x.start and x.end <= end]
    return masked_word(text[start:end], inside)


def _is_value_of(name: str, word: str) -> bool:
    """A password may look like an assignment."""
    return suggests_a_secret(name) and not word.startswith("--")


def _in_script(text: str, start: int, end: int, named: Sequence[Secret]) -> Iterator[Secret]:
    # Signs, such as the one in `password = ...`, pass a name on.
    words = [word for word in _SHELL_WORD.finditer(text, start, end) if not re.fullmatch(r"[=:\[\]{}]+", word[0])]
    bare = [re.sub(r""".*\[(?=["'])|["'\]]|:$""", "", word[0]) for word in words]
    for word, name in zip(words, _names_of(bare)):
        parts = list(_PART.finditer(text, *word.span()))
        if len(parts) > 1 and suggests_a_secret(name):
            yield Secret(*word.span(), name)
            continue
        for part, own in zip(parts, _names_of([each[0] for each in parts])):
            is_quoted, own = part[0][0] in "\"'", own or name
            span = (
                (part.start() + 1, part.end() - 1)
                if is_quoted
                else (part.start(), part.start() + len(part[0].rstrip(":[")))
            )
            if is_quoted and re.search(r"\s", part[0]) and not suggests_a_secret(own):
                yield from _in_script(text, *span, named)
            else:
                yield from _in_word(text, *span, own, named)
