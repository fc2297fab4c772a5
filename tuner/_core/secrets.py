"""Masks every value in a command that is not plainly harmless, and takes those values out of what a program prints."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote

from tuner._core.harmless import is_harmless, is_readable, means_a_password, suggests_a_secret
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
_ATOM = re.compile(
    r"""(["'])(?P<quoted>(?:\\.|(?!\1)[^\\])*)\1|[^\s"';&|<>()`,]+(?:&\w+=[^\s"';&|<>()`,]*)*""", re.DOTALL
)
# These take a user's name and then the password.
_TAKES_TWO = re.compile("(?i:auth|login|creds|credentials)$")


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
        text = text.replace(secret, MASK) if len(secret) >= _SHORTEST_IN_A_LOG else text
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
    name, is_first = "", False
    for word in words:
        yield name
        is_setting = re.fullmatch(r"[\w.-]+=", word) or (not name and _is_dotted_setting(word))
        if _OPTION.fullmatch(word) or is_setting:
            name, is_first = word.strip("-="), True
        elif is_first and _TAKES_TWO.search(name):
            is_first = False
        else:
            name = ""


def _is_dotted_setting(word: str) -> bool:
    """Some programs take a setting as two words, such as db.pwd and its value."""
    return bool(re.fullmatch(r"\w+(\.\w+)+", word)) and suggests_a_secret(word.rpartition(".")[2])


def _in_word(text: str, start: int, end: int, name: str, named: Sequence[Secret]) -> Iterator[Secret]:
    word = text[start:end]
    if word == "--" or (_OPTION.fullmatch(word) and is_readable(word)):
        return
    # Several assignments in one word may be harmless once the secrets among them are masked.
    if any(start < each.start < end for each in named) and is_harmless(name, _shown(text, start, end, named)):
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
    atoms = list(_ATOM.finditer(text, start, end))
    for atom, name in zip(atoms, _names_of([each[0] for each in atoms])):
        if atom["quoted"] is None:
            yield from _in_word(text, atom.start(), atom.start() + len(atom[0].rstrip(":")), name, named)
        elif suggests_a_secret(name) or not re.search(r"\s", atom["quoted"]):
            yield from _in_word(text, *atom.span("quoted"), name, named)
        else:
            yield from _in_script(text, *atom.span("quoted"), named)
