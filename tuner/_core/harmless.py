"""Says whether an argument's value is plainly no secret. It looks only at the text, so every host says the same."""

from __future__ import annotations

import json
import re
from typing import Any

from tuner._core.named_secrets import ABOUT_ONE, MASK, REFERENCE, SWITCH, is_sure, plain_name

# These match anywhere in a name whose words are in lower case and joined by dashes.
_PASSWORD = re.compile(
    r"pass(?!es|age|ive)(?<!bypass)|pwd|pw\b|psw|secret|jwt|\b(pin|otp|totp|pat|psk)$"
    r"|(api|access|private|licen[cs]e)-?(key|token)|token-(hf|hub|github|wandb)"
)
_SUGGESTIVE = re.compile(
    r"tokens?\b|(?<!mon|hot)keys?\b|auth\b|cred|login|\bsig(nature)?\b|cookie|session|bearer|hmac|salt|webhook"
    r"|licen[cs]e|phrase|mnemonic|\bsas\b|^p$"
)
# A column of a data set, or a word of a tokenizer's.
_NO_SECRET = re.compile(
    r"(^|-)(text|label|sort|input|output|image|target|group|column|metric|split|pad|eos|bos|unk|sep|mask|cls|stop)"
    r"-(key|token)s?$"
)
_SHORTEST_SECRET = 4
_MOST_ASSIGNMENTS = 40
_LONGEST_WORD = 15
_NUMBER = re.compile(r"[-+]?(\d{1,12}|\d{0,12}\.\d{1,17})([eE][-+]?\d{1,3})?")
# No password is so short, and no PIN has a point.
_SMALL_NUMBER = re.compile(r"[-+]?(\d{1,3}|\d{0,3}\.\d{1,6})")
_SPECIAL_TOKEN = re.compile(r"<[\w/|]{1,16}>|\[[A-Z]{1,8}\]|(?i:yes|no|on|off|auto)|\W{1,3}")
# What a launcher or a shell fills in, and what is masked already.
_FILLED_IN = re.compile(rf"\{{+\w+\}}+|\$\{{\w+(:?\?)?\}}|\$([A-Z_][A-Z0-9_]*\b|[0-9@])|{re.escape(MASK)}")
_WITH_A_DEFAULT = re.compile(r"\$\{(\w+):?[-+=]([^{}]*)\}")
_HEADER_OR_DSN = re.compile(r"[\w-]+: ?(\w+ )?\*\*\*|\w+:\*\*\*@(tcp|unix)\([\w.:/-]+\)/\w*")
_URL = re.compile(
    r"[a-z][\w+:]*://((?P<user>[^/:@]*)(:\*\*\*)?@)?([\w.{}-]*|\[[0-9a-f:]+\])(:(\d{1,5}|\{\w+\}))?"
    r"(?P<path>/[^?#]*)?(?P<query>[?#].*)?"
)
_ROOTED = re.compile(r"(~|\.{1,2})?/(\.?[A-Z]?[a-z]{2,15}\d{0,3}([_.-][a-z\d]+)*(/|$)|$)|(~|\.{1,2})/")
_FILE_NAME = re.compile(r"(?P<stem>.*\w)\.(?P<ending>[a-z]{1,11}\d?|[A-Z]{1,4})")
_USUAL_ENDING = re.compile(
    r"(?i:py|sh|pth?|ckpt|bin|safetensors|onnx|npy|npz|pkl|h5|jsonl?|ya?ml|toml|[ct]sv|txt|log|parquet|tar|gz|zip"
    r"|jpe?g|png|wav|flac|mp[34]|pem|crt|key)"
)
# A slice, a range of shards, a time, and the sizes in some models' names.
_NOTATION = re.compile(r"\[\d*%?:\d*%?\]|\{\d+\.\.\d+\}|T\d\d:\d\d(:\d\d)?|@\d{1,4}px\b|:\d{1,3}[bm]\b")
_PATH_CHARACTERS = re.compile(r"[\w./~ *?()-]+")
_HASH = re.compile(r"(?=.*\d)(?=.*[a-f])[0-9a-f]{8,}", re.IGNORECASE)
# A name and a port, a device and its number, or an application as uvicorn and gunicorn name it.
_PAIR = re.compile(
    r"[\w./-]*:(\d{1,5}|([a-z_]*_)?(app|api|application|server?|service|main|model)(\(\))?)|[\w./-]+\.py:\w+"
)
_ASSIGNMENT = re.compile(r"[-+~]{0,2}(?P<name>[A-Za-z_][\w./-]*)=(?P<value>.*)", re.DOTALL)
# The pieces of a name, as in 8x7B, wav2vec2, CIFAR100 and SmolLM2.
_WORD = re.compile(
    r"[A-Za-z\d]{0,5}|[a-z]{0,15}\d{0,8}([a-z]{0,2}|(\d(x|vec)\d{1,4}){1,3}d?)|[A-Z]{1,9}\d{0,4}([A-Z]|x\d{1,2})?"
    r"|([a-z]{3,}|[A-Z]{0,3})((?=[AEIOU]|.[a-z]*[aeiouy])[A-Z][a-z]{2,14}|No|To)+[A-Z]{0,5}\d{0,4}"
)


def means_a_password(name: str) -> bool:
    """Such a value can hardly choose the work, so a study resumes when it has been renewed."""
    return is_sure(name) or _matches(_PASSWORD, name)


def suggests_a_secret(name: str) -> bool:
    return means_a_password(name) or _matches(_SUGGESTIVE, name)


def names_the_next(word: str) -> bool:
    """Some programs take a setting as two words, such as DB_PASS and its value."""
    is_name = (
        re.fullmatch(r"[\w.-]+", word) and is_readable(word) and not _USUAL_ENDING.fullmatch(word.rpartition(".")[2])
    )
    return bool(is_name) and (means_a_password(word) or ("." in word and suggests_a_secret(word.rpartition(".")[2])))


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    plain = plain_name(name)
    return bool(pattern.search(plain)) and not (
        ABOUT_ONE.search(plain) or SWITCH.match(plain) or _NO_SECRET.search(plain)
    )


def is_harmless(name: str, value: str) -> bool:
    """`name` is that of its option, or empty. Parts of the value may be masked already."""
    if not value or value == MASK or REFERENCE.fullmatch(value) or _HEADER_OR_DSN.fullmatch(value):
        return True
    if not all(is_harmless(each, given) for own, given in _WITH_A_DEFAULT.findall(value) for each in (name, own)):
        return False
    text = _NOTATION.sub("", _FILLED_IN.sub("0", _WITH_A_DEFAULT.sub("0", value)))
    if value.count("=") > _MOST_ASSIGNMENTS or (":" in value and re.fullmatch("u|.*user(-?name)?", plain_name(name))):
        return False
    if suggests_a_secret(name):
        return _is_harmless_under_a_doubt(text, is_password=means_a_password(name))
    if len(text) < _SHORTEST_SECRET or _NUMBER.fullmatch(text) or _SPECIAL_TOKEN.fullmatch(text):
        return True
    if url := _URL.fullmatch(value):
        return _is_harmless_url(url)
    if _PAIR.fullmatch(text):
        return is_readable(re.sub("[:()]", "/", text))
    return _is_path(text) or is_readable(text) or _has_harmless_parts(value)


def _is_harmless_under_a_doubt(text: str, *, is_password: bool) -> bool:
    if _SPECIAL_TOKEN.fullmatch(text) or _SMALL_NUMBER.fullmatch(text):
        return True
    is_file = _is_path(text) and (_ROOTED.match(text) or _USUAL_ENDING.fullmatch(text.rpartition(".")[2]))
    is_count = text.isdecimal() and len(text) < 7
    return not is_password and bool(is_file or is_count or len(text) < _SHORTEST_SECRET)


def is_readable(text: str) -> bool:
    """Whether it is made of words and small numbers, as the name of a model is, and not of characters drawn by lot."""
    text = re.sub(r"[^\W\x00-\x7f]", "a", text)
    is_serial = len(text) > _LONGEST_WORD and text.isupper() and "_" not in text
    pieces = re.split("[/._~*+-]", text)
    is_hash = len(text) > _LONGEST_WORD and _HASH.fullmatch("".join(pieces))
    return not (is_serial or is_hash) and all(map(_is_word, pieces))


def _is_word(piece: str) -> bool:
    is_long = len(piece) > _LONGEST_WORD and (piece.islower() or piece.isdigit())
    is_unspeakable = re.search("[bcdfghjklmnpqrstvwxz]{6}", piece.lower())
    return not (is_long or is_unspeakable or _HASH.fullmatch(piece)) and bool(_WORD.fullmatch(piece))


def _is_path(text: str) -> bool:
    """A folder may be named after a hash, so a path is known by how it begins or ends."""
    if not _PATH_CHARACTERS.fullmatch(text):
        return False
    first, *others = text.split("/")
    is_below = bool(others) and first.isalpha() and first.islower() and is_readable(first)
    has_plain_parts = all(is_readable(part) or _HASH.fullmatch(part) for part in others)
    file = _FILE_NAME.fullmatch(text)
    is_file = file and (_USUAL_ENDING.fullmatch(file["ending"]) or is_readable(file["stem"].replace(" ", "-")))
    return bool(_ROOTED.match(text) or is_file or (is_below and has_plain_parts))


def _is_harmless_url(url: re.Match[str]) -> bool:
    path, query = _FILLED_IN.sub("0", url["path"] or ""), re.split("[?#&;]", url["query"] or "")
    return is_readable(path) and all(_is_harmless_part(each) for each in (url["user"] or "", *query))


def _has_harmless_parts(value: str) -> bool:
    """Of JSON, of a list, or of several assignments."""
    try:
        if isinstance(content := json.loads(value), (dict, list)):
            return _is_harmless_json("", content)
    except (ValueError, RecursionError):
        pass
    words = value.split()
    is_list = len(words) == 1 or all(_ASSIGNMENT.fullmatch(word) or _NUMBER.match(word.strip("[(")) for word in words)
    # A folder may be named after its settings, as in runs/lr=0.1/seed=1.
    parts = re.split(r"[,;\s]+|/(?=[a-z_]+=[\d.])", value.strip("[]()"))
    if not is_list or (parts == [value] and not _ASSIGNMENT.fullmatch(value)):
        return False
    return all(map(_is_harmless_part, parts))


def _is_harmless_part(part: str) -> bool:
    if found := _ASSIGNMENT.fullmatch(part):
        # Base64 ends in equals signs.
        return is_readable(found["name"]) and found["value"][:1] != "=" and is_harmless(found["name"], found["value"])
    return is_harmless("", part)


def _is_harmless_json(name: str, content: Any) -> bool:
    if isinstance(content, (dict, list)):
        own = content if isinstance(content, dict) else dict(enumerate(content))
        keys = [key if isinstance(key, str) else "" for key in own]
        # A value may be the name of the next, as in {"name": "DB_PASSWORD", "value": ...}.
        before = ["", *(each if names_the_next(str(each)) else "" for each in own.values())]
        items = zip(keys, before, own.values())
        return all(is_readable(key) and _is_harmless_json(named or f"{name}.{key}", x) for key, named, x in items)
    return is_harmless(name, str(content))
