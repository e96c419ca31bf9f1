"""What it takes, beside SQL, to bring a lab up to this protocol. Its old processes must all have ended."""

import json
import os
import shlex
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from tensorshare.core.functions import is_call
from tensorshare.core.secrets import masked, masked_data, secrets_among, secrets_of
from tensorshare.runtime.control import LOCK, is_held
from tensorshare.runtime.keeper.folder import JobFolder

_METER_IN_1, _METER = "tensorshare.measuring.process", "tensorshare.runtime.measuring.process"
# By table, these are the columns that can hold a job's name or output: as text, and as JSON.
_SHOWN = {
    "jobs": (("name", "pinned"), ("apart", "status", "history", "memo")),
    "events": (("detail",), ()),
    "workloads": (("name", "family"), ()),
    "bottlenecks": ((), ("bottleneck",)),
}


def obstacle(lab: Path, open_jobs: Mapping[int, str]) -> str:
    """Say what a user must do before an older lab can be migrated, or return "" if it can be now.

    Args:
        open_jobs: The names of the jobs that have not ended, by id.
    """
    steps = "".join(f"\n- {step}" for step in _steps(lab, open_jobs))
    return steps and (
        f"An earlier version of tensorshare is still at work in the lab {lab}. Nothing has been changed."
        f"{steps}\nThen open the lab again, and its queue goes on. Meanwhile, a lab in another folder works."
    )


def _steps(lab: Path, open_jobs: Mapping[int, str]) -> Iterator[str]:
    # A supervisor of this protocol may itself be the one that opens the store.
    if is_held(lab / LOCK) and (pid := (lab / LOCK).read_text()) != str(os.getpid()):
        yield (
            f"End its supervisor now with `kill {pid}`, since that can start no more jobs. "
            "Running jobs go on, unguarded, and waiting ones stay queued."
        )
    for job, name in open_jobs.items():
        if not is_held((folder := JobFolder.of(lab, job)).lock):
            continue
        if folder.parked.exists():
            wake = shlex.join(["rm", str(folder.leave)])
            yield f"Job {name!r} is suspended in memory. When its GPU is free, let it finish with `{wake}`."
        else:
            kills = "".join(f", or give it up with `kill {pid}`" for pid in _keepers_of(folder))
            yield f"Wait for job {name!r} to end{kills}."


def _keepers_of(folder: JobFolder) -> list[int]:
    """Return the id of the job's keeper, unless that cannot be seen from here, as from another container."""
    commands = {each.pid: each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"])}
    return [pid for pid, words in commands.items() if "-m" in words and str(folder.path) in words[-3:]]


def update_launches(lab: Path, open_jobs: Iterable[int]) -> None:
    """Point the meters that the first release has queued at their present module."""
    for folder in (JobFolder.of(lab, job) for job in open_jobs):
        with suppress(FileNotFoundError, ValueError):  # The job has started, or will report its bad launch.
            if (launch := folder.read_launch()).argv[-1:] == [_METER_IN_1]:
                folder.write_launch(launch.replace(argv=[*launch.argv[:-1], _METER]))


def mask_secrets(db: sqlite3.Connection) -> None:
    """Mask the secrets that the first two releases have stored in jobs' names, as `Job` does."""
    secrets: set[str] = set()
    for name, command, options in db.execute("SELECT name, command, options FROM jobs").fetchall():
        cmd, parameters = json.loads(command), json.loads(options).get("parameters") or {}
        secrets |= secrets_of(name) | (
            secrets_among(parameters) if is_call(cmd) else secrets_of(cmd, parameters)
        )
    if not secrets:
        return
    db.create_function("masked", 1, lambda text: text and masked(text, secrets))
    db.create_function(
        "masked_json", 1, lambda text: text and json.dumps(masked_data(json.loads(text), secrets))
    )
    for table, (texts, data) in _SHOWN.items():
        changes = [*(f"{c} = masked({c})" for c in texts), *(f"{c} = masked_json({c})" for c in data)]
        db.execute(f"UPDATE {table} SET {', '.join(changes)}")
    for path in ("$.after", "$.owner", "$.parameters"):  # A metric's pattern may look like a secret.
        db.execute(
            "UPDATE jobs SET options = json_replace(options, :path, "
            "json(masked_json(json_quote(json_extract(options, :path)))))",
            {"path": path},
        )
