"""Takes secrets that a job has printed out of its log, from which errors and reports quote."""

import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path

LEAST_LENGTH = 8  # a shorter value could be any word or number in the log
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|KEY|PASS|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|AUTH|PAT)(_|$)", re.I
)
_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")


def secrets_in(env: Mapping[str, str]) -> list[bytes]:
    named = [value for name, value in env.items() if _SECRET_NAME.search(name) and not os.path.exists(value)]  # noqa: PTH110
    found = {*named, *_IN_URL.findall(" ".join(env.values()))}
    return sorted(
        (os.fsencode(value) for value in found if len(value) >= LEAST_LENGTH), key=len, reverse=True
    )


def scrub(log: Path, secrets: list[bytes]) -> None:
    """In place, so that it needs no disk space."""
    if secrets and log.stat().st_size:
        with log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as text:
            for secret in secrets:
                at = 0
                while (at := text.find(secret, at)) >= 0:
                    text[at : at + len(secret)] = b"*" * len(secret)
                    at += len(secret)
