"""Records which interpreter a job has used, and which packages that had.

A record has lines: the interpreter, its version, and then the path of each package's metadata.
"""

from __future__ import annotations

import os
import sys

from . import _tensorshare_remarks as remarks


def describe(folder: str) -> None:
    """Write this interpreter's record into a folder, unless another process of the job has."""
    record = os.path.join(folder, sys.executable.replace("/", "%")[-200:])
    if os.path.exists(record):
        return
    lines = [sys.executable, sys.version.split()[0], *packages_in(sys.path)]
    with remarks.ignoring(OSError):
        os.makedirs(folder, exist_ok=True)
        with open(record, "xb") as file:
            file.write(os.fsencode("\n".join(lines)))


def packages_in(folders: list[str]) -> list[str]:
    """List the metadata of the packages that are installed in these folders. Its name has the version."""
    found = []
    for folder in folders:
        with remarks.ignoring(OSError):
            names = sorted(os.listdir(folder))
            found += [
                os.path.join(folder, name) for name in names if name.endswith((".dist-info", ".egg-info"))
            ]
    return found
