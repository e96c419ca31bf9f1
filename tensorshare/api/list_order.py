"""Finds the order that `&` and `wait` give to a list of commands.

As in a shell, `wait` holds back what follows until all before it has ended, even if that has failed. A list
that ends some lines with `&` means the others to end before the next begins. A list with no `&` only names
its jobs, so they may all share.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorshare.core.errors import InputError
from tensorshare.core.job import digest_of
from tensorshare.core.stages import Stage
from tensorshare.runtime.keeper.launch import QUOTED

_OPAQUE = rf"{QUOTED}|`[^`]*`|\$\{{[^{{}}]*\}}|(?<=[$=])\([^()]*\)|(?<=[<>])&"
_AMPERSAND = r"(?<![&|])&(?![&>])"
_WAIT = r"wait(?P<arguments>\s[^;&|]*)?"
_OPENS_WITH_WAIT = re.compile(rf"{_WAIT}(?P<join>;|&&|$)\s*")
_ENDS_WITH_WAIT = re.compile(rf"\s*(?P<join>&&|[;&])\s*{_WAIT};?$")
_HAS_WAIT = re.compile(r"(^|[;&|{]|\b(do|then|else|time)\s)\s*wait(?![^\s;&|])")
# After a closing `&`, a line may still note the process's id, or leave it time to start.
_ENDS_IN_BACKGROUND = re.compile(rf"\s*{_AMPERSAND}\s*(disown|sleep [\w.]+|\w+\+?=(\$!|_+))?$")
# Such a line leaves nothing for later ones. If they waited for it, they would wait for a device to be free.
_DOES_NO_WORK = re.compile(r"sleep [\w.]+|echo\b[^;&|>$`]*")


class Line(NamedTuple):
    """A line's command, without the `&` and `wait` whose work the queue does. It may then be empty."""

    command: str
    in_background: bool = False
    waits_before: bool = False
    waits_after: bool = False


def blanked(command: str, subshells: bool = False) -> str:
    """Return a command with underscores for the signs in what is quoted or substituted, or in a subshell."""
    pattern, hidden = _OPAQUE + r"|\([^()]*\)" * subshells, 1
    while hidden:
        command, hidden = re.subn(pattern, lambda found: re.sub(r"\W", "_", found[0]), command)
    return command


def line_of(text: str) -> Line:
    """Read a line's `&` and `wait`. Several commands on one line stay one job."""
    signs, waits_before = blanked(text, subshells=True), False
    if found := _OPENS_WITH_WAIT.match(signs):
        if found["join"] == "&&" and (found["arguments"] or "").strip():
            raise InputError("wait cannot tell here whether a job succeeded. Use '# after=NAME' for that.")
        text, signs, waits_before = text[found.end() :], signs[found.end() :], True
    last_wait = _ENDS_WITH_WAIT.search(signs)
    closing = last_wait or _ENDS_IN_BACKGROUND.search(signs)
    work = signs[: closing.start()] if closing else signs
    waits_within = bool(_HAS_WAIT.search(work))
    if not re.search(_AMPERSAND, work):
        text = text[: len(work)]
    elif closing and not last_wait:  # With its closing `&`, the job lasts until all of its commands end.
        text = f"{text[: len(work)]} &"
    in_background = last_wait["join"] == "&" if last_wait else bool(closing)
    return Line(text, in_background, waits_before or waits_within, bool(last_wait) or waits_within)


def stages_of(lines: Sequence[Line]) -> list[Stage | None]:
    """Return a stage for each line that has a command, or None for each if none of them waits."""
    has_background = any(line.in_background for line in lines)
    number, numbers, until, unawaited = 0, list[int](), dict[int, int](), list[int]()

    def barrier(awaited: list[int]) -> None:
        nonlocal number
        number += 1
        until.update(dict.fromkeys(awaited, number))
        awaited.clear()

    for line in lines:
        if line.waits_before:
            barrier(unawaited)
        if line.command:
            numbers.append(number)
            if has_background and not line.in_background and not _DOES_NO_WORK.fullmatch(line.command):
                barrier([len(numbers) - 1])
            else:
                unawaited.append(len(numbers) - 1)
        if line.waits_after:
            barrier(unawaited)
    source = digest_of(lines)
    is_ordered = any(numbers)
    return [Stage(source, each, until.get(at)) if is_ordered else None for at, each in enumerate(numbers)]
