"""Takes secrets out of the files that a job has written for us, from which errors and reports quote."""

import binascii
import mmap
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tensorshare.core.secrets import longest_first, secrets_among
from tensorshare.hook._tensorshare_files import CALL_PREFIX
from tensorshare.runtime.keeper.folder import JobFolder, Launch, remove_tree

# This file is kept and deleted with a function's arguments, which a retry inherits without reading them.
_OF_CALL = CALL_PREFIX + "secrets"


def declare(launch: Launch, secrets: Iterable[str]) -> None:
    """Tell whoever keeps a job of the secrets in its command or arguments."""
    variables = as_variables(secrets)
    launch.env |= variables
    if variables and launch.files:
        launch.files[_OF_CALL] = binascii.b2a_base64(os.fsencode("\0".join(variables.values()))).decode()


def secrets_of_call(folder: JobFolder) -> list[bytes]:
    """Return the secrets among the arguments of a job's function, while those are stored."""
    with suppress(FileNotFoundError):
        return list(filter(None, (folder.products / _OF_CALL).read_bytes().split(b"\0")))
    return []


def as_variables(secrets: Iterable[str]) -> dict[str, str]:
    """Return variables in which `secrets_in` finds these secrets."""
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
    secrets, found = [*secrets, *secrets_of_call(folder)], False
    for file in (folder.raised, folder.metrics, folder.library_metrics, folder.remarks, folder.log):
        with suppress(FileNotFoundError):
            found |= scrub(file, secrets)
    if found:
        remove_tree(folder.index)
        folder.scrubbed_index.mkdir(mode=0o700, exist_ok=True)


def scrub(log: Path, secrets: list[bytes]) -> bool:
    """Overwrite each secret in a file with asterisks, and tell whether it had any. It needs no disk space."""
    found = False
    if secrets and log.stat().st_size:
        with log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as text:
            for secret in secrets:
                at = 0
                while (at := text.find(secret, at)) >= 0:
                    text[at : at + len(secret)] = b"*" * len(secret)
                    at, found = at + len(secret), True
    return found
