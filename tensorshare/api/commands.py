"""Jobs from a list of shell commands."""

import re
import shlex
import subprocess
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from tensorshare.core.batch_checks import check_queue_size
from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text
from tensorshare.core.job import Job
from tensorshare.core.objective import Objective
from tensorshare.runtime.devices.launch import QUOTED, shell

# The arguments of `Job` that can be given as text. `after` takes several.
OPTIONS: dict[str, type] = {
    **dict.fromkeys(("name", "workload", "family", "cwd", "after", "suspend", "owner"), str),
    **dict.fromkeys(("max_slowdown", "time_limit_s", "memory_cap_mib"), float),
    **dict.fromkeys(("steps", "priority", "retries", "workers"), int),
    **dict.fromkeys(("alone", "restartable", "device_as_number", "spawns"), bool),
}
# And those of `Objective`.
_OF_OBJECTIVE: dict[str, type] = {
    **dict.fromkeys(("latency_s", "percentile", "window_s", "split"), float),
    **{"metrics_url": str, "metric": str, "mps": bool},
}
OPTIONS |= _OF_OBJECTIVE
_COMMENT = re.compile(rf"{QUOTED}|(?<!\S)(?P<found>#)")
_SETS_UP = re.compile(r"(cd|export|source|\.|set|module|(conda|mamba|micromamba) activate)\s[^;&|]*|\w+=\S*")


def read_jobs(source: Any, **options: Any) -> list[Job]:
    """A job for each command in a text file, named by the words that set it apart from the others.

    Args:
        source: A path, or an open text file such as `io.StringIO`.
        options: Passed to every `Job`. A line's own comment overrides them: `# name=base steps=5000`.
    """
    label, text = read_text(source, "The commands")
    lines = list(_commands(text))
    check_queue_size(len(lines))
    jobs, named = [], []
    for number, command, comment in lines:
        try:
            if _SETS_UP.fullmatch(command):
                raise InputError(
                    f"{command!r} would not reach the other lines, since each runs in a shell of its own. "
                    "Put it before each command, joined with &&."
                )
            own = with_objective(_options(comment))
            jobs.append(Job(command, **options | own))
        except InputError as error:
            raise InputError(f"{label}, line {number}: {error}") from error
        named.append(own.get("name"))
    _check_whole(label, lines)
    if twice := [name for name, count in Counter(filter(None, named)).items() if count > 1]:
        raise InputError(f"{label}: more than one line has name={twice[0]}.")
    taken = set(filter(None, named))
    short = _short_names([command for _, command, _ in lines])
    return [
        job if own else replace(job, name=unused(name, taken))
        for job, own, name in zip(jobs, named, short, strict=True)
    ]


def with_objective(options: dict[str, Any]) -> dict[str, Any]:
    """`OPTIONS` as arguments of `Job`."""
    if not (given := {name: value for name, value in options.items() if name in _OF_OBJECTIVE}):
        return options
    if "latency_s" not in given:
        raise InputError(f"{next(iter(given))} is for a service, so it needs latency_s.")
    return {name: options[name] for name in options.keys() - given} | {"objective": Objective(**given)}


def unused(name: str, taken: set[str]) -> str:
    """`name`, numbered if need be. It is added to `taken`."""
    free, copy = name, 1
    while free in taken:
        copy += 1
        free = f"{name} ({copy})"
    taken.add(free)
    return free


def _commands(text: str) -> Iterator[tuple[int, str, str]]:
    """The line number, the command and its comment. A closing `&` and `wait` are the queue's work now."""
    started, first, lines = "", 0, re.split(r"\r\n?|\n", text)
    for number, line in enumerate([*lines, ""], 1):
        line, first = started + line.replace("\N{NO-BREAK SPACE}", " ").rstrip(), first if started else number
        cut = next((m.start() for m in _COMMENT.finditer(line) if m["found"]), len(line))
        command, comment = line[:cut].strip(), line[cut + 1 :]
        if cut == len(line) and command.endswith(("\\", "&&", "|")) and number <= len(lines):
            started = line[:-1] if command.endswith("\\") else f"{line} "
            continue
        started, command = "", re.sub(r"^[$!]\s+|^!|\s*(?<![&\\])&$", "", command)
        if command not in ("", "wait"):
            yield first, command, comment


def _check_whole(label: str, lines: Sequence[tuple[int, str, str]]) -> None:
    """The shell parses each command and runs none. A line of a loop is no command by itself."""

    def broken(count: int) -> bool:
        script = "".join(f"( {command}\n)\n" for _, command, _ in lines[:count]).encode()
        return subprocess.run([shell(), "-n"], input=script, capture_output=True, check=False).returncode != 0

    if broken(len(lines)):
        number, command, _ = lines[bisect_left(range(1, len(lines)), True, key=broken)]
        raise InputError(
            f"{label}, line {number}: {command!r} is not a whole command. Give one a line, with no loop."
        )


def _options(comment: str) -> dict[str, Any]:
    """A comment that starts with one of the options must be options throughout."""
    if comment.strip(" \t'\"").partition("=")[0] not in OPTIONS or "=" not in comment:
        return {}
    try:
        return {k: _value(k, v) for k, v in (word.split("=", 1) for word in shlex.split(comment))}
    except (KeyError, ValueError) as error:
        raise InputError(
            f"cannot read {comment.strip()!r}. Write options as in 'name=base max_slowdown=1.3 steps=5000'. "
            f"They are: {', '.join(OPTIONS)}."
        ) from error


def _value(option: str, text: str) -> object:
    if OPTIONS[option] is bool:
        return {"true": True, "false": False}[text.lower()]
    return text.split(",") if option == "after" else OPTIONS[option](text)


def _short_names(commands: Sequence[str]) -> list[str]:
    """The settings that not all commands have, or failing that the script."""
    parts = [re.findall(r"-\S+\s+[^\s-]\S*|\S+", command) for command in commands]
    common = set.intersection(*map(set, parts)) if parts else set()
    names = []
    for command, words in zip(commands, parts, strict=True):
        script = re.search(r"\S+\.(py|sh)\b", command)
        own = " ".join(" ".join(word.lstrip("-").split()) for word in words if word not in common).strip()
        names.append(own or (PurePath(script[0]).name if script else command))
    return names
