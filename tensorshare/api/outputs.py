"""Reads the logs of a run's jobs, and the values that their functions have returned."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorshare.api.handle import POLL_S, RunHandle
from tensorshare.api.results.outcomes import outcome
from tensorshare.core.errors import InputError
from tensorshare.core.files import read_log
from tensorshare.core.functions import is_call
from tensorshare.core.job import Job, secrets_of_job
from tensorshare.core.records import ENDED
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.secrets import as_variables, secrets_in, secrets_of_call, starred


def result(run: RunHandle, job: str | Job | None, timeout: float | None) -> Any:
    """Wait for a job that runs a function, and return its value or raise its exception."""
    if job is None:
        if len(rows := run.rows()) != 1:
            raise InputError(f"This run has {len(rows):,} jobs. Give the name of one.")
        job = rows[0].name
    name = job.name if isinstance(job, Job) else job
    if not is_call(run.store.described(run.job(name).id)[0].cmd):
        raise InputError(f"Job {name!r} is a command, so it returns nothing. See run.results().")
    run.wait_until(lambda _: run.job(name).status.state in ENDED, timeout)
    return outcome(run.store.folder, run.job(name))


def secrets(run: RunHandle, name: str, given: Mapping[str, Job]) -> list[bytes]:
    """Return the secrets to take out of a job's log, which its keeper does only at the end.

    Args:
        given: By name, the jobs whose `env` is still known.
    """
    row = run.job(name)
    job = given.get(row.name) or run.store.described(row.id)[0]
    found = secrets_in({**os.environ, **job.env, **as_variables(secrets_of_job(job))})
    return found + secrets_of_call(JobFolder.of(run.store.folder, row.id))


def hidden(pieces: Iterable[str], secrets: Sequence[bytes]) -> Iterator[str]:
    """Yield pieces of text with asterisks for their secrets. What may begin one waits for the next piece."""
    data, shown, longest = b"", 0, max(map(len, secrets), default=0)
    for piece in pieces:
        data += piece.encode()
        end = max(shown, len(data) - longest)
        while end < len(data) and not any(secret[:-1].startswith(data[end:]) for secret in secrets):
            end += 1
        yield starred(data, secrets)[shown:end].decode()
        data, shown = data[max(0, end - longest) :], min(end, longest)
    if rest := starred(data, secrets)[shown:]:
        yield rest.decode()


def follow(run: RunHandle, name: str, lines: int) -> Iterator[str]:
    """Yield the last `lines` of a job's log, and then the rest as it comes, until this attempt ends."""
    job = run.job(name).id
    log = JobFolder.of(run.store.folder, job).log
    while job in run.open_ids() and not log.exists():
        time.sleep(POLL_S)
    if log.exists():
        with log.open(encoding="utf-8", errors="replace", newline="") as file:
            size = file.seek(0, os.SEEK_END)
            tail = read_log(log, lines, until=size)
            whole = tail and os.pread(file.fileno(), 1, size - 1) == b"\n"
            yield tail + "\n" * bool(whole)
            while True:
                still_open = job in run.open_ids()
                yield from iter(lambda: file.read(2**16), "")
                if not still_open:
                    return
                time.sleep(POLL_S)
