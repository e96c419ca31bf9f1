"""Takes secrets that a job has printed out of its log, from which errors and reports quote."""

import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path

LEAST_LENGTH = 8  # A shorter value could be any word or number in the log.
_SURELY_SECRET = re.compile(
    r"SECRET|PASS(WORD|WD|PHRASE)|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY", re.IGNORECASE
)
# These also name things such as SORT_KEY=val_loss and PAD_TOKEN=<|endoftext|>, which a log must keep.
_MAYBE_SECRET = re.compile(r"(^|_)(TOKEN|KEY|AUTH|PASS|PAT)(_|$)", re.IGNORECASE)
_HARMLESS = re.compile(r"[a-z_/]{0,15}|[<\[].*", re.IGNORECASE)
_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")


def secrets_in(env: Mapping[str, str]) -> list[bytes]:
    """Return the values that look like secrets, and passwords in URLs, from the longest to the shortest."""
    named = [
        value
        for name, value in env.items()
        if (_SURELY_SECRET.search(name) or (_MAYBE_SECRET.search(name) and not _HARMLESS.fullmatch(value)))
        and not os.path.exists(value)  # noqa: PTH110  (a value need not be a valid path)
    ]
    found = {*named, *_IN_URL.findall(" ".join(env.values()))}
    return sorted(
        (os.fsencode(value) for value in found if len(value) >= LEAST_LENGTH), key=len, reverse=True
    )


def scrub(log: Path, secrets: list[bytes]) -> None:
    """Overwrite each secret in a log with asterisks. That is done in place, so it needs no disk space."""
    if secrets and log.stat().st_size:
        with log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as text:
            for secret in secrets:
                at = 0
                while (at := text.find(secret, at)) >= 0:
                    text[at : at + len(secret)] = b"*" * len(secret)
                    at += len(secret)
