"""The form in which a job is sent to a cluster.

Each machine makes its own launch from that form, with its own environment and Python.
"""

import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorshare.core.errors import InputError
from tensorshare.core.functions import is_call
from tensorshare.core.job import Job
from tensorshare.runtime.keeper.folder import Launch
from tensorshare.runtime.keeper.inheritance import own_settings
from tensorshare.runtime.keeper.launch import files_of, prepare
from tensorshare.runtime.keeper.suspending import RESTARTS_VARIABLE

PRODUCTS = "tensorshare-jobs"  # This folder of the shared one has what the machines must all see.
_SENT_FIELDS = ("cmd", "name", "memory_cap_mib", "device_as_number", "workers", "spawns")


def packed(batch: Sequence[Job], shared: str, dry_run: bool) -> list[Launch]:
    """Return a portable launch for each job. Raise InputError for one that cannot run on this cluster.

    Jobs that are queued together get one copy of their folder on each machine. A folder that lies inside the
    `shared` one is used in place.
    """
    for job in batch:
        if job.objective:
            raise InputError(f"Job {job.name!r} is a service, and those run only in a lab of one machine.")
        if is_call(job.cmd) and not shared:
            raise InputError(
                f"Job {job.name!r} is a function, which needs a folder that all of the cluster's machines "
                "have. Give that as ts.Lab(shared=...)."
            )
        if not job.cwd.is_dir():
            raise InputError(f"Job {job.name!r}: no such folder: {job.cwd}")
    in_place = Path(shared).resolve() if shared else None
    copies = {
        cwd: "" if in_place and cwd.resolve().is_relative_to(in_place) else secrets.token_hex(4)
        for cwd in {job.cwd for job in batch}
    }
    common = {"python": sys.executable, "dry_run": dry_run, "restarts": 0}
    # The other settings of a process describe its machine.
    common["settings"] = {name: value for name, value in own_settings().items() if name == "umask"}
    common["products"] = shared and str(Path(shared, PRODUCTS, secrets.token_hex(6)))
    return [
        Launch(
            [],
            str(job.cwd),
            dict(job.env),
            keep=job.restartable or job.retries > 0,
            # With no shared folder, a checkpoint would stay behind on the job's old machine.
            suspend=job.suspend if shared else "never",
            portable=common
            | {"copy": copies[job.cwd], "job": {name: getattr(job, name) for name in _SENT_FIELDS}},
            files=files_of(job),
        )
        for job in batch
    ]


def copy_in(node_folder: Path, copy: str) -> Path:
    """Return where a machine keeps the copy of a job's folder that has this name."""
    return node_folder / "work" / copy


def unpacked(launch: Launch, node_folder: Path, meeting: Mapping[str, str]) -> Launch:
    """Make this machine's launch from a portable one. Raise InputError if the job could not start here.

    Args:
        meeting: The environment variables that tell the ranks where rank 0 is.
    """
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
    made = made.replace(
        settings=portable.get("settings"), snapshot="" if portable["copy"] else launch.snapshot
    )
    return made.replace(env={**made.env, **meeting, RESTARTS_VARIABLE: str(portable["restarts"])})
