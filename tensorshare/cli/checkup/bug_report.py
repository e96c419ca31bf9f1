"""The file that `doctor --full` writes, with whatever would identify its user masked."""

import getpass
import os
import platform
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TextIO

import psutil

import tensorshare as ts
from tensorshare.cli.findings import Finding
from tensorshare.cli.output import printable
from tensorshare.core.files import read_log
from tensorshare.runtime import control
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.secrets import secrets_in
from tensorshare.runtime.store import Store

_LOG_LINES = 30
_MOST_EVENTS = 60
_LIBRARIES = ("nvidia-ml-py", "psutil", "numpy", "scipy", "pandas")
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_MPS_PIPE_DIRECTORY",
    "PYTORCH_CUDA_ALLOC_CONF",
)


@contextmanager
def create(given: str | None) -> Iterator[TextIO]:
    """Open a new file, so that a bad path is refused before any job runs. It is removed if it stays empty."""
    path = Path(time.strftime("tensorshare-doctor-%Y%m%d-%H%M%S.txt") if given is None else given)
    with suppress(RuntimeError):  # There is no such user, so the next step finds no such folder.
        path = path.expanduser()
    path = path.absolute()
    try:
        file = path.open("x", encoding="utf-8", errors="replace")
    except OSError as error:
        why = "it is a folder" if path.is_dir() else error.strerror
        raise ts.InputError(
            f"Cannot write the report to {path}: {why}. Name a new file with --report."
        ) from error
    try:
        yield file
    finally:
        with suppress(OSError):  # `write` has already told of a full disk.
            file.close()
        if path.exists() and not path.stat().st_size:
            path.unlink()


def write(file: TextIO, facts: Mapping[str, str], findings: Sequence[Finding], evidence: str) -> None:
    """Write the masked report: facts about the machine, then the findings, and then the evidence.

    Raises:
        TensorShareError: The file cannot be written, as on a full disk.
    """
    head = [f"{name}: {value}" for name, value in (_machine() | dict(facts)).items()]
    parts = [
        "# tensorshare doctor --full",
        "\n".join(head),
        "## Findings",
        "\n".join(map(str, findings)),
        evidence,
    ]
    try:
        file.write(masked(printable("\n\n".join(filter(None, parts)))) + "\n")
        file.flush()
    except OSError as error:
        raise ts.TensorShareError(f"Cannot write the report to {file.name}: {error.strerror}.") from error


def _machine() -> dict[str, str]:
    memory_gib = psutil.virtual_memory().total / 2**30
    return {
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "tensorshare": f"{ts.__version__}, in Python {platform.python_version()}",
        "libraries": ", ".join(f"{name} {_version(name)}" for name in _LIBRARIES),
        "system": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores, {memory_gib:,.0f} GiB",
    } | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "missing"


def evidence(lab: Path, titles: Iterable[str]) -> str:
    """Return the events and log tails of the trials that have run, given the titles of all in order."""
    if not lab.exists():
        return ""
    parts = []
    try:
        store = Store(lab)
        for run, title in zip(store.run_ids(), titles, strict=False):
            began = store.run(run).submitted_at
            events = [f"{at - began:7.2f} s  {' '.join(rest)}".rstrip() for at, *rest in store.events(run)]
            parts += [f"## Trial {run}: {title}", _section("Events", "\n".join(events[-_MOST_EVENTS:]))]
            for job in store.jobs(run):
                log = read_log(JobFolder.of(lab, job.id).log, _LOG_LINES)
                parts.append(_section(f"The end of the log of {job.name} ({job.status.state})", log))
        parts.append(_section("The end of the supervisor's log", read_log(lab / control.LOG, _LOG_LINES)))
    except (ts.TensorShareError, OSError) as error:
        parts.append(f"The temporary lab cannot be read: {error}")
    return "\n\n".join(parts)


def _section(title: str, text: str) -> str:
    return f"### {title}\n{text or '(empty)'}"


def masked(text: str) -> str:
    """Replace the secrets in the environment, the home folder, and the names of the host and the user."""
    for secret in secrets_in(os.environ):
        text = text.replace(os.fsdecode(secret), "<secret>")
    host = platform.node()
    masks = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        masks[getpass.getuser()] = "<user>"
    with suppress(RuntimeError):
        masks |= {str(home).rstrip("/"): "~" for home in (Path.home(), Path.home().resolve())}
    names = "|".join(map(re.escape, sorted(filter(None, masks), key=len, reverse=True)))
    # Only whole words count, or a user called "al" would spoil "validation".
    return re.sub(rf"(?<![^\W_])({names})(?![^\W_])", lambda found: masks[found[0]], text) if names else text
