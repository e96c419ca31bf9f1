"""Finds the parameters that jobs have without declaring them, from what differs between their commands."""

import functools
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorshare.api.metrics.names import mode_of
from tensorshare.api.siblings import names_an_output
from tensorshare.core.functions import LONGEST_LABEL

_OPTION = re.compile(r"--?(?P<name>[A-Za-z][\w.-]*)(=(?P<value>.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"[+~]*(?P<name>[A-Za-z_][\w./@-]*)=(?P<value>.*)", re.DOTALL)
_OPERATOR = re.compile(r"&&|\|\|?|;")
_REDIRECTION = re.compile(r"[\d&]?[<>]+(?P<target>.*)", re.DOTALL)


class Settings(NamedTuple):
    """What sets a job apart.

    Attributes:
        program: The words of its command that are no setting, such as "python train.py".
        parameters: Its declared parameters, and the options that other jobs of its program set otherwise.
    """

    program: tuple[str, ...]
    parameters: dict[str, Any]


def settings_of(lines: Sequence[str], given: Sequence[Mapping[str, Any]]) -> list[Settings]:
    """Return each job's settings.

    Args:
        lines: Each job's command, or that of its sweep.
        given: Each job's options. If those have parameters that are not a sweep's, they are all that it has.
    """
    are_declared = ["parameters" in options and "sweep" not in options for options in given]
    by_program = defaultdict[tuple[str, ...], list[Mapping[str, Any]]](list)
    for line in dict.fromkeys(line for line, skip in zip(lines, are_declared, strict=True) if not skip):
        by_program[parse(line)[0]].append(parse(line)[1])
    differing = {
        program: [
            name
            for name in dict.fromkeys(name for options in every for name in options)
            if len({repr(options.get(name)) for options in every}) > 1
        ]
        for program, every in by_program.items()
    }
    found = []
    for line, job, is_declared in zip(lines, given, are_declared, strict=True):
        (program, options), own = parse(line), job.get("parameters", {})
        if is_declared:
            found.append(Settings(tuple(word for word in program if "=" not in word), own))
        else:
            more = {name: options[name] for name in differing[program] if name in options and name not in own}
            found.append(Settings(program, {**own, **more}))
    return found


def comparable(value: object) -> str:
    """Return a value as text that is the same however it was given, as 0.001 and "1e-3" are."""
    return repr(_typed(str(value)))


@functools.lru_cache(maxsize=4096)
def parse(line: str) -> tuple[tuple[str, ...], Mapping[str, Any]]:
    """Split a command into its program and its options. Those that only name an output are left out."""
    words = line.split()
    if re.search(r"""['"\\]""", line):
        with suppress(ValueError):
            words = shlex.split(line)
    program: list[str] = []
    found: list[tuple[str, list[str]]] = []
    is_open = is_target = False  # The first is True while words belong to the last option.
    for before, word in zip(["", *words], words, strict=False):
        option, redirection = _OPTION.fullmatch(word), _REDIRECTION.fullmatch(word)
        if is_target or redirection:
            is_open, is_target = False, bool(redirection and not redirection["target"])
        elif before in ("-m", "-c") and not any(map(_is_script, program)):
            program.append(word)
            is_open = False
        elif setting := option or (None if is_open and not found[-1][1] else _ASSIGNMENT.fullmatch(word)):
            found.append((setting["name"], [] if setting["value"] is None else [setting["value"]]))
            is_open = setting["value"] is None
        elif not program or _OPERATOR.fullmatch(before) or _OPERATOR.fullmatch(word) or _is_script(word):
            program.append(word)
            is_open = False
        elif is_open:
            found[-1][1].append(word)
        else:
            found.append(("argument", [word]))
    options: dict[str, Any] = {}
    for name, values in found:
        text = " ".join(values)
        if len(text) > LONGEST_LABEL or (mode_of(name) and f"-{name}" not in line and _typed(text) != text):
            program.append(f"{name}={text}")  # It would make a poor column, or pass for a metric.
        elif not (names_an_output(name) or re.search(r"\{\w+\}", text)):
            while name in options:
                name += "'"
            options[name] = _typed(text) if values else True
    return tuple(program), options


def _is_script(word: str) -> bool:
    return word.endswith((".py", ".sh"))


def _typed(text: str) -> object:
    for kind in (int, float) if re.fullmatch(r"[-+.\deE]{1,30}", text) else ():
        with suppress(ValueError):
            return kind(text)
    return text
