"""What counts as a secret in a command, a setting or the environment, and what is shown in its place.

Keepers import this module, so its patterns are compiled only when they are first needed.
"""

import binascii
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

LEAST_LENGTH = 8  # A shorter secret could be any word or number, so only a telling name gives it away.
_MASK = "***"
# A text with none of these, in lower case, holds no secret. Most do not, and are passed over quickly.
_HINT = re.compile(
    r"secret|pass|credential|key|token|auth|pat(?!h)|bearer|login|webhook|@|sk-|hf_|gh[pousr]_"
)

# These match a name, in lower case and with "_" between its words.
_SURELY = r"secret|pass(word|wd|phrase)|credential|(api|access|private)_?key"
_LIKELY = r"(^|_)((auth|access|api|hf)?token|auth|pass|pat|webhook(_url)?)$"
_MAYBE = r"(^|_)(token|key|auth|pass|pat)(_|$)"
_IS_ABOUT_ONE = r"_(file|path|dir|sock|env|var|name|len|length|size|bits)$"
# These match values. The first is for those that are no secret under any name: a switch, a mask, a variable,
# a slot, a file or a small number.
_STAND_IN = (
    r"(?i:true|false|none|null)?|\.\.\.|\*\*\*.*|\$([A-Z_][A-Z\d_]*|[a-z_]+|[({].*)|`.*|\{\w+\}"
    r"|[~.]*/[a-z\d_./-]*|[\w./~-]+\.(json|txt|pem|ya?ml)|-?(\d{1,3}|\d*\.\d+)(e[-+]?\d+)?"
)
_WORD = r"[A-Za-z_/]{1,15}|[-+\d.e]{1,10}|[<\[].*|\W+"  # An example is PAD_TOKEN=<|endoftext|>.
_WORDS = r"(([A-Za-z]{1,15}\d{0,4}|\d{1,3})([-_/.,@]+|$))+"  # An example is --sort-key val/top1_accuracy.

# This matches `name=value`, `--name value`, `"name": "value"` and the header `X-Name: value`. The value is
# not consumed, since it may hold settings of its own, as the line that `bash -c` is given does.
_SETTING = (
    r"""(?<![\w.-])(?P<name>(?P<dash>-)?(?P<header>[Xx]-|(?i:api-key|private-token))?[\w.-]*+)"""
    r"""(?:=|\\?["']:\s*|(?(dash)(?:[ \t]+|\s*\\\n\s*|["'],\s*)(?!["']?-|\d?[<>])|(?(header):\s*|(?!))))"""
    r"""(?=\\?(?P<quote>["'])?(?P<value>(?(quote).*?(?=\\?(?P=quote)|$)|[^\s"';&|]*[^\s"';&|,)}\\])))"""
)
# Each of these has one group, which is a secret under any name.
_SHAPES = (
    r"://[^/\s:@]*:([^/\s]+)@",
    r"://([\w-]{20,})@",
    r"(?i)(?:\bbearer|authorization\W+(?:basic|token))\s+((?![a-z]{1,7}\b(?![-.]\w))[\w.~+/=-]+)",
    r"(?<![\w-])((?:sk-(?:\w+-)*|hf_|gh[pousr]_|github_pat_)[A-Za-z\d]{16}[\w-]*)",
    r"\blogin\s+(?:--[\w=:/.-]+\s+)*[\"']?((?=[\w-]*\d)[\w-]{32,})",  # An example is `wandb login KEY`.
)


def is_secret(name: str, value: str) -> bool:
    """Tell whether an option, variable or argument of this name holds a secret, given its value."""
    if not _HINT.search(name.lower()):
        return False
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if re.search(_IS_ABOUT_ONE, words) or re.fullmatch(_STAND_IN, value):
        return False
    if re.search(_SURELY, words):
        return True
    if len(value) < LEAST_LENGTH or not (re.search(_MAYBE, words) or re.search(_LIKELY, words)):
        return False
    return not re.fullmatch(_WORD if re.search(_LIKELY, words) else f"{_WORD}|{_WORDS}", value)


def secrets_among(settings: Mapping[Any, Any]) -> set[str]:
    """Return the secrets in variables, parameters or arguments, and in the lists and dicts among them."""
    return {secret for name, value in settings.items() for secret in _held_by(str(name), value, 0)}


def secrets_of(cmd: str | Sequence[str], parameters: Mapping[str, Any] | None = None) -> set[str]:
    """Return the secrets of a command and its parameters. A masked parameter is looked for in the command."""
    words = [cmd] if isinstance(cmd, str) else list(cmd)
    line = " ".join(words)
    found = _held_by("", cmd, 0) | secrets_among(parameters or {})
    if not isinstance(cmd, str) and _HINT.search(line.lower()):
        for option, after in zip(words, [*words[1:], ""], strict=True):
            name, joined, value = option.partition("=")
            if name.startswith("-") and (joined or not after.startswith("-")):
                found |= _held_by(name, value if joined else after, 0)
    if masks := [v for v in (parameters or {}).values() if isinstance(v, str) and v.startswith(_MASK)]:
        found |= {word for word in (*words, *re.split(r"""[\s"'=;&|]""", line)) if _mask(word) in masks}
    return found


def masked(text: str, known: Iterable[str] = ()) -> str:
    """Return a text with a mask in place of each secret that it shows to be one, and of each `known` one."""
    for secret in longest_first(known):
        text = text.replace(secret, _mask(secret))
    for start, end in reversed(_places(text)):
        text = text[:start] + _mask(text[start:end]) + text[end:]
    return text


def masked_data(data: Any, known: Collection[str] = (), name: str = "") -> Any:
    """Return JSON data with every text in it masked. `name` is the key under which the data stands."""
    if isinstance(data, dict):
        return {masked(key, known): masked_data(value, known, key) for key, value in data.items()}
    if isinstance(data, list):
        return [masked_data(each, known, name) for each in data]
    if isinstance(data, str):
        return _mask(data) if is_secret(name, data) else masked(data, known)
    return data


def longest_first(secrets: Iterable[str]) -> list[str]:
    """Return the secrets that are long enough to be searched for, so that none comes after a part of it."""
    return sorted({secret for secret in secrets if len(secret) >= LEAST_LENGTH}, key=len, reverse=True)


def _mask(secret: str) -> str:
    """Return asterisks and a 16-bit checksum, which keeps apart two jobs that differ only in a secret."""
    return f"{_MASK}{binascii.crc_hqx(secret.encode(errors='replace'), 0):04x}"


def _held_by(name: str, value: object, depth: int) -> set[str]:
    if isinstance(value, str):
        return {value} if is_secret(name, value) else {value[start:end] for start, end in _places(value)}
    # Anything larger or deeper is data, and not settings.
    if not isinstance(value, dict | list | tuple) or len(value) > 1000 or depth > 2:
        return set()
    items = value.items() if isinstance(value, dict) else ((name, each) for each in value)
    return {secret for key, each in items for secret in _held_by(str(key), each, depth + 1)}


def _places(text: str) -> list[tuple[int, int]]:
    """Return the start and the end of each secret in a text, in order. None overlaps another."""
    if not _HINT.search(text.lower()):
        return []
    setting, *shapes = _patterns()
    spans = [m.span("value") for m in setting.finditer(text) if is_secret(m["name"], m["value"])]
    spans += [m.span(1) for shape in shapes for m in shape.finditer(text) if is_secret("secret", m[1])]
    places: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if places and start < places[-1][1]:
            start, end = places[-1][0], max(end, places.pop()[1])
        places.append((start, end))
    return places


@functools.cache
def _patterns() -> list[re.Pattern[str]]:
    return list(map(re.compile, (_SETTING, *_SHAPES)))
