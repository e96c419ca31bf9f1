"""Reads back what a job's function has returned or raised."""

import os
import pickle
from pathlib import Path
from typing import Any

from tensorshare.core.errors import JobFailed
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.secrets import secrets_in, starred
from tensorshare.runtime.store import JobRow


class JobTraceback(Exception):
    """The traceback from a job's process, which is shown as the cause of the job's exception."""


def outcome(lab: Path, row: JobRow) -> Any:
    """Return what the function of an ended job returned, or raise what it raised.

    Raises:
        JobFailed: If the job ended in any other way, or its outcome cannot be loaded.
    """
    from tensorshare.core.pickling import unpacked

    status, job, folder = row.status, f"Job {row.name!r}", JobFolder.of(lab, row.id)
    file = folder.returned if status.state == "done" else folder.raised
    if status.state == "done" and not file.exists():
        if not file.parent.exists():
            raise JobFailed(f"{job} is done, but its folder {file.parent} has been deleted.")
        return None  # The function ended through `sys.exit(0)`.
    if status.state != "done" and (status.state != "failed" or status.stopped or not file.exists()):
        raise JobFailed(f"{job} {status.error or f'was {status.state}.'}")
    text, value = "", None
    try:
        # The first two releases stored an exception with its secrets. A returned value is left as it is.
        secrets = [] if status.state == "done" else secrets_in(os.environ)
        text, data = pickle.loads(starred(file.read_bytes(), secrets))
        value = data and unpacked(data)
    except Exception as error:
        if status.state == "done":
            raise JobFailed(f"{job} returned a value that cannot be loaded here: {error!r}") from error
    if status.state == "done":
        if text:
            raise JobFailed(f"{job} {text}")
        return value
    if not isinstance(value, Exception):
        raise JobFailed(f"{job} raised an exception that cannot be loaded here:\n{text}")
    raise value from JobTraceback(f"in job {row.name!r}\n{text.rstrip()}")
