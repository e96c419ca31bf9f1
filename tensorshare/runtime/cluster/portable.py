"""A job as it travels. Each machine makes its own launch of it, with its own environment and Python."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tensorshare.core.errors import InputError
from tensorshare.core.job import Job
from tensorshare.runtime.devices.folder import Launch
from tensorshare.runtime.devices.launch import prepare
from tensorshare.runtime.devices.suspending import RESTARTS_VARIABLE

_TRAVEL = ("cmd", "name", "memory_cap_mib", "device_as_number", "workers", "spawns")


def packed(batch: Sequence[Job], shared: str, dry_run: bool) -> list[Launch]:
    """Jobs that are queued together get one copy of their folder on each machine."""
    for job in batch:
        if job.objective:
            raise InputError(f"Job {job.name!r} is a service, and those run only in a lab of one machine.")
        if not job.cwd.is_dir():
            raise InputError(f"Job {job.name!r}: no such folder: {job.cwd}")
    in_place = Path(shared).resolve() if shared else None
    copies = {
        cwd: "" if in_place and cwd.resolve().is_relative_to(in_place) else secrets.token_hex(4)
        for cwd in {job.cwd for job in batch}
    }
    common = {"python": sys.executable, "dry_run": dry_run, "restarts": 0}
    return [
        Launch(
            [],
            str(job.cwd),
            dict(job.env),
            keep=True,  # its machine may be lost
            suspend=job.suspend if shared else "never",  # or its checkpoint would stay behind
            portable=common
            | {"copy": copies[job.cwd], "job": {name: getattr(job, name) for name in _TRAVEL}},
        )
        for job in batch
    ]


def copy_in(node_folder: Path, copy: str) -> Path:
    return node_folder / "work" / copy


def unpacked(launch: Launch, node_folder: Path, meeting: Mapping[str, str]) -> Launch:
    """Raises InputError if it could not start on this machine. `meeting` tells ranks where rank 0 is."""
    assert launch.portable is not None
    portable, given = launch.portable, dict(launch.portable["job"])
    cwd = copy_in(node_folder, portable["copy"]) if portable["copy"] else Path(launch.cwd)

    def here(word: str) -> str:
        if word == portable["python"]:
            return sys.executable
        inside = Path(word).is_relative_to(launch.cwd)
        return str(cwd / Path(word).relative_to(launch.cwd)) if inside else word

    if not isinstance(given["cmd"], str):
        given["cmd"] = [here(word) for word in given["cmd"]]
    made = prepare(Job(**given, cwd=cwd, env=launch.env, suspend=launch.suspend), portable["dry_run"])
    return replace(made, env={**made.env, **meeting, RESTARTS_VARIABLE: str(portable["restarts"])})
