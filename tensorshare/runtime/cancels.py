"""Requests to cancel that cannot go through the store, since its disk is full or a client has it locked.

Each is an empty file, which takes no room, and is named after a run and a range of its jobs' ids.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path

FOLDER = "cancels"


def prepare(lab: Path) -> None:
    """Make the folder while there is room for it."""
    with suppress(OSError):
        (lab / FOLDER).mkdir(mode=0o700, exist_ok=True)


def request(lab: Path, run: int, jobs: Iterable[int]) -> None:
    """Ask the supervisor to cancel the jobs that have these ids."""
    prepare(lab)
    for _, pairs in groupby(enumerate(sorted(jobs)), lambda pair: pair[1] - pair[0]):
        ids = [job for _, job in pairs]
        (lab / FOLDER / f"{run}-{ids[0]}-{ids[-1]}").touch(0o600)


def requested(lab: Path) -> dict[Path, tuple[int, range]]:
    """Return the run and the ids of each request, by its file."""
    found = {}
    with suppress(OSError):
        for path in (lab / FOLDER).iterdir():
            with suppress(ValueError):
                run, first, last = map(int, path.name.split("-"))
                found[path] = run, range(first, last + 1)
    return found
