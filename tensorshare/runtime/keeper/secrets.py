"""Takes secrets out of the files that a job has written for us, from which errors and reports quote."""

import mmap
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tensorshare.core.secrets import longest_first, secrets_among
from tensorshare.runtime.keeper.folder import JobFolder


def as_variables(secrets: Iterable[str]) -> dict[str, str]:
    """Return variables that tell whoever keeps a job of the secrets in its command or arguments."""
    usable = [secret for secret in longest_first(secrets) if "\0" not in secret and len(secret) < 2**14]
    return {f"TENSORSHARE_SECRET_{at}": secret for at, secret in enumerate(usable)}


def secrets_in(env: Mapping[str, str]) -> list[bytes]:
    """Return the secrets in an environment, from the longest to the shortest. A file's path is none."""
    found = longest_first(secrets_among(env))
    return [os.fsencode(v) for v in found if not os.path.exists(v)]  # noqa: PTH110  (it may be no valid path)


def starred(data: bytes, secrets: Iterable[bytes]) -> bytes:
    """Return a copy of some data as `scrub` would leave it."""
    for secret in secrets:
        data = data.replace(secret, b"*" * len(secret))
    return data


def scrub_job(folder: JobFolder, secrets: list[bytes]) -> None:
    """Scrub a job's log, metrics, remarks and exception. A pickle still loads, since no length changes."""
    for file in (folder.raised, folder.metrics, folder.remarks):
        with suppress(FileNotFoundError):
            scrub(file, secrets)
    scrub(folder.log, secrets)


def scrub(log: Path, secrets: list[bytes]) -> None:
    """Overwrite each secret in a file with asterisks. That is done in place, so it needs no disk space."""
    if secrets and log.stat().st_size:
        with log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as text:
            for secret in secrets:
                at = 0
                while (at := text.find(secret, at)) >= 0:
                    text[at : at + len(secret)] = b"*" * len(secret)
                    at += len(secret)
