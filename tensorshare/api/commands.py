"""`ts.read_jobs`, which turns a list of shell commands into jobs."""

import re
import shlex
import subprocess
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import islice
from pathlib import PurePath
from typing import Any

from tensorshare.api.list_order import Line, blanked, line_of, stages_of
from tensorshare.core.batch_checks import MOST_QUEUED, check_queue_size
from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text
from tensorshare.core.job import Job, changed
from tensorshare.core.objective import Objective
from tensorshare.core.secrets import masked
from tensorshare.runtime.keeper.launch import QUOTED, shell

# These arguments of `Job` can be given as text. `after` takes several names, separated by commas.
OPTIONS: dict[str, type] = {
    **dict.fromkeys(("name", "workload", "family", "cwd", "after", "suspend", "owner"), str),
    **dict.fromkeys(("max_slowdown", "time_limit_s", "memory_cap_mib"), float),
    **dict.fromkeys(("steps", "priority", "retries", "workers"), int),
    **dict.fromkeys(("alone", "restartable", "device_as_number", "spawns", "fail_fast", "stops_early"), bool),
}
# These arguments of `Objective` can be given in the same way.
_OBJECTIVE_OPTIONS: dict[str, type] = {
    **dict.fromkeys(("latency_s", "percentile", "window_s", "split"), float),
    **{"metrics_url": str, "metric": str, "mps": bool},
}
OPTIONS |= _OBJECTIVE_OPTIONS
_MOST_MIB, _LONGEST_LINE = 32, 2**17
# This matches the start of each line that surely is a job: no comment, `wait`, or rest of the line before.
_A_COMMAND = re.compile(r"(?m)(?<![\\|]\n)(?<!&&\n)^[ \t]*+(?!wait\b)[\w./]")
_COMMENT = re.compile(rf"{QUOTED}|(?<!\S)(?P<found>#)")
# These commands change only their own shell. So do assignments, and the definition of a function.
_SETUP = (
    "cd|pushd|popd|export|unset|declare|typeset|readonly|local|alias|set|shopt|ulimit|umask|trap|source|[.]"
    r"|module|ml|workon|deactivate|eval _+\w*(conda|mamba|pyenv)\w*"
    "|(conda|mamba|micromamba|pyenv|spack) (env )?(activate|deactivate|shell|load)"
)
_SETS_UP = re.compile(rf"(\w+\+?=\S*(\s+|$))*(({_SETUP})(\s.*)?)?")
_FUNCTION = re.compile(r"(function\s+[\w-]+\s*(\(\))?|[\w-]+\s*\(\))\s*\{[^{}]*\}\s*;?")
_KEY = re.compile(rf"{QUOTED}|(?:^|[,;]?\s+)-*(?P<key>[A-Za-z][\w-]*)\s*(?P<sign>[=:])\s*")
# To drop one of these without a word could harm a job, so anything like one is read or refused.
_LIMITS = ("max_slowdown", "time_limit_s", "memory_cap_mib", "latency_s")
_A_LIMIT = re.compile(
    r"\b(max[\s_-]?slow[\s_-]?down|time[_-]?limit|memory[_-]?cap|latency[_-]s)\w*\s*([=:]|\s\d)",
    re.IGNORECASE,
)


def read_jobs(source: Any, *, encoding: str = "utf-8", **options: Any) -> list[Job]:
    """Return a job for each command in a text file, named by the words that set it apart from the others.

    Each line runs in a shell of its own. A leading `$` or `!` is dropped. The jobs after a `wait` start once
    all before it have ended. If some lines end with `&`, each other line ends before the next one starts.

    Args:
        source: A path, or an open text file such as `io.StringIO`.
        encoding: The file's encoding, such as "utf-16" or "cp1252".
        options: Arguments for every `Job`. A line's own comment overrides them: `# name=base steps=5000`.

    Raises:
        InputError: If a line is not a whole command, as in a loop, or only sets up the shell, as `cd` does.

    Example:
        >>> import io
        >>> text = '''
        ... python train.py --lr 0.1
        ... python train.py --lr 0.01  # name=slow steps=5000
        ... '''
        >>> [job.name for job in ts.read_jobs(io.StringIO(text), max_slowdown=1.5)]
        ['lr 0.1', 'slow']
    """
    label, text = read_text(source, "The commands", encoding, _MOST_MIB)
    _check_size(label, text)
    lines, order = [], list[Line]()
    for number, whole, comment in _commands(text):
        try:
            order.append(line := line_of(whole))
        except InputError as error:
            raise InputError(f"{label}, line {number}: {error}") from error
        if line.command:
            lines.append((number, line.command, comment))
        elif _is_only_options(comment):
            raise InputError(
                f"{label}, line {number}: {comment.strip()!r} applies to no job. Put it at the end of a "
                "command's line, or give it for all of the jobs as an argument."
            )
    check_queue_size(len(lines))
    jobs, named = [], []
    for (number, command, comment), stage in zip(lines, stages_of(order), strict=True):
        try:
            if _only_sets_up(command):
                raise InputError(
                    f"{command!r} would not reach the other lines, since each runs in a shell of its own. "
                    "Put it before each command, joined with &&."
                )
            own = with_objective(_options(comment))
            jobs.append(Job(command, **options | own, stage=stage))
        except InputError as error:
            raise InputError(f"{label}, line {number}: {error}") from error
        named.append(own.get("name"))
    _check_syntax(label, lines)
    if duplicates := [name for name, count in Counter(filter(None, named)).items() if count > 1]:
        raise InputError(f"{label}: more than one line has name={duplicates[0]}.")
    taken = set(filter(None, named))
    short = _short_names([masked(command) for _, command, _ in lines])
    return [
        job if own else changed(job, name=unused(name, taken))
        for job, own, name in zip(jobs, named, short, strict=True)
    ]


def check_addition(jobs: Sequence[Job]) -> None:
    """Refuse to add a list that opens with `wait` to other jobs, since it would not wait for them."""
    if jobs[0].stage and jobs[0].stage.number:
        raise InputError(
            "A wait holds only for the commands of its own list. Give them all together, or use after=."
        )


def with_objective(options: dict[str, Any]) -> dict[str, Any]:
    """Return options as arguments of `Job`, with those of a service gathered into an `Objective`."""
    if not (given := {name: value for name, value in options.items() if name in _OBJECTIVE_OPTIONS}):
        return options
    if "latency_s" not in given:
        raise InputError(f"{next(iter(given))} is for a service, so it needs latency_s.")
    return {name: options[name] for name in options.keys() - given} | {"objective": Objective(**given)}


def unused(name: str, taken: set[str]) -> str:
    """Return `name`, with a number such as " (2)" if it is already taken, and add the result to `taken`."""
    if name in taken:  # Copies are numbered in order, so a bisection finds the next among thousands.
        copy = bisect_left(range(len(taken) + 2), True, 2, key=lambda n: f"{name} ({n})" not in taken)
        name = f"{name} ({copy})"
    taken.add(name)
    return name


def _check_size(label: str, text: str) -> None:
    """Refuse at once a list that is too long, since reading each line would take minutes."""
    if text.count("\n") > 10 * MOST_QUEUED or next(
        islice(_A_COMMAND.finditer(text), MOST_QUEUED, None), None
    ):
        raise InputError(f"{label} has too many lines; the limit is {MOST_QUEUED:,} commands.")
    if max(map(len, text.splitlines()), default=0) > _LONGEST_LINE:
        raise InputError(
            f"{label} has a line of over {_LONGEST_LINE:,} characters, which no shell can be given."
        )


def _commands(text: str) -> Iterator[tuple[int, str, str]]:
    """Yield each command's line number, text and comment, with continued lines joined.

    A line that has only a comment is yielded with an empty command.
    """
    continued, first, lines = "", 0, re.split(r"\r\n?|\n", text)
    for number, line in enumerate([*lines, ""], 1):
        line, first = (
            continued + line.replace("\N{NO-BREAK SPACE}", " ").rstrip(),
            first if continued else number,
        )
        cut = next((m.start() for m in _COMMENT.finditer(line) if m["found"]), len(line))
        command, comment = line[:cut].strip(), line[cut + 1 :]
        if cut == len(line) and command.endswith(("\\", "&&", "|")) and number <= len(lines):
            continued = line[:-1] if command.endswith("\\") else f"{line} "
            continue
        continued, command = "", re.sub(r"^[$!]\s+|^!", "", command)
        if command.startswith("```"):
            command = ""
        if command or comment:
            yield first, command, comment


def _only_sets_up(command: str) -> bool:
    """Tell whether every command of a line only changes its own shell, as `cd` and `export` do.

    The shell cannot be asked without running the line. The answer only ever refuses a list, in which later
    lines would silently run in the wrong folder or environment. It decides nothing about a job.
    """
    signs = blanked(command)
    # What follows `||` only handles a failure, as in `cd runs || exit`.
    parts = re.split(r"[;&|]", re.sub(r"\|\|[^;&|]*", "", signs))
    return bool(_FUNCTION.fullmatch(signs)) or all(_SETS_UP.fullmatch(part.strip()) for part in parts)


def _check_syntax(label: str, lines: Sequence[tuple[int, str, str]]) -> None:
    """Raise `InputError` for the first line that is not a whole command, such as a line of a loop.

    The shell parses the commands, and runs none.
    """

    def broken(count: int) -> bool:
        script = "".join(f"( {command}\n)\n" for _, command, _ in lines[:count]).encode()
        return subprocess.run([shell(), "-n"], input=script, capture_output=True, check=False).returncode != 0

    if broken(len(lines)):
        number, command, _ = lines[bisect_left(range(1, len(lines)), True, key=broken)]
        raise InputError(
            f"{label}, line {number}: {command!r} is not a whole command. Give one a line, with no loop."
        )


def _options(comment: str) -> dict[str, Any]:
    """Return the options in a comment. A comment that is meant to hold options must hold nothing else."""
    text, keys = _spelt_plainly(comment)
    known = [key for key in keys if key in OPTIONS]
    starts = bool(known) and text.lstrip("'\"").startswith(f"{known[0]}=")
    only_settings = bool(known) and all("=" in word for word in text.split())
    misspelt = any(get_close_matches(key, _LIMITS, 1, 0.8) for key in keys)
    if not (starts or only_settings or misspelt or _A_LIMIT.search(text)):
        return {}
    try:
        return {k: _value(k, v) for k, v in (word.split("=", 1) for word in shlex.split(text))}
    except (KeyError, ValueError) as error:
        raise InputError(
            f"cannot read {comment.strip()!r}. Write options as in 'name=base max_slowdown=1.3 steps=5000', "
            f"with nothing else in the comment. They are: {', '.join(OPTIONS)}."
        ) from error


def _spelt_plainly(comment: str) -> tuple[str, list[str]]:
    """Respell a comment's options, such as `Max-Slowdown = 1.1`, as `max_slowdown=1.1`. Also list its keys.

    A colon does for the equals sign only before a number, since `name: ...` and `steps: ...` start prose.
    """
    keys = []

    def respell(found: re.Match[str]) -> str:
        key, rest = (found["key"] or "").lower().replace("-", "_"), found.string[found.end() :]
        is_value = re.match(r"([\d.]+|true|false)\W*($|[\w-]+\s*[=:])", rest, re.IGNORECASE)
        if not key or (found["sign"] == ":" and not (key in OPTIONS and is_value)):
            return found[0]
        keys.append(key)
        return f" {key}="

    text = re.sub(r"(?i)\bmax slowdown(?=\s*[=:])", "max_slowdown", comment.strip(" \t#"))
    text = _KEY.sub(respell, text).strip()
    return text, [*re.findall(r"^['\"](\w+)=", text), *keys]


def _is_only_options(comment: str) -> bool:
    """Tell whether a comment is a well-formed list of options, with a limit among them."""
    try:
        return not _options(comment).keys().isdisjoint(_LIMITS)
    except InputError:
        return False


def _value(option: str, text: str) -> object:
    if OPTIONS[option] is bool:
        return {"true": True, "false": False}[text.lower()]
    return text.split(",") if option == "after" else OPTIONS[option](text)


def _short_names(commands: Sequence[str]) -> list[str]:
    """Name each command by the settings that not all commands have, or failing that by its script."""
    parts = [re.findall(r"-\S+\s+[^\s-]\S*|\S+", command) for command in commands]
    common = set.intersection(*map(set, parts)) if parts else set()
    names = []
    for command, words in zip(commands, parts, strict=True):
        script = re.search(r"\S+\.(py|sh)\b", command)
        own = " ".join(" ".join(word.lstrip("-").split()) for word in words if word not in common).strip()
        names.append(own or (PurePath(script[0]).name if script else command))
    return names
