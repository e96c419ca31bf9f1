"""The doctor's checks of the file system that has the lab's folder."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from tensorshare.cli.findings import Finding
from tensorshare.core.files import try_lock
from tensorshare.runtime import tenancy
from tensorshare.runtime.allocation import Allocation, Tenant

_NETWORK = re.compile(r"nfs|cifs|smb|lustre|gpfs|ceph|beegfs|sshfs|gluster|weka|panfs|^afs|^9p")
_IN_MEMORY = ("tmpfs", "ramfs")
_CHECK = "file system"


def findings(lab: Path) -> Iterator[Finding]:
    """Try what a lab needs of its file system, and say whether the lab is safe there."""
    kind, tenant, us = _kind(lab), Tenant.of(lab), Allocation.of(os.environ)
    is_shared = bool(_NETWORK.search(kind))
    if lacking := _lacking(lab):
        yield Finding(_CHECK, "fault", f"{kind}, where {lacking}", "Use --lab on another disk.")
    elif kind in _IN_MEMORY:
        yield Finding(_CHECK, "warning", f"{kind}, which a restart empties", "Use --lab on a disk.")
    elif is_shared and not tenant:
        fix = "Open this lab from one machine only, or use --lab on a local disk."
        yield Finding(_CHECK, "warning", f"{kind}, where SQLite's locks cannot be trusted", fix)
    elif us and not is_shared:
        fix = "If the cluster has other nodes, submit from a folder that they all have."
        yield Finding(_CHECK, "warning", f"{kind}, which only {us.node} may have", fix)
    else:
        yield Finding(_CHECK, "ok", f"{kind}, with locks and links")
    if us and not tenant:
        fix = "Leave --lab out, or give a new folder."
        yield Finding("Slurm", "warning", "this lab was not made under Slurm, so its jobs may leave it", fix)
    elif us and tenancy.job_states() is None:
        detail = f"squeue {'does not answer' if shutil.which('squeue') else 'is missing'}"
        fix = f"A lab then counts as free once nothing has used it for {tenancy.SILENT_S:g} s."
        yield Finding("Slurm", "warning", detail, fix)
    elif tenant:
        detail = f"{tenant.allocation} is the lab's latest, and locks its store only on that node's own disk"
        yield Finding("Slurm", "ok", detail)


def _kind(folder: Path) -> str:
    """Return the type of a folder's file system. Of mounts at one place, as autofs makes, the last counts."""
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else "unknown"


def _lacking(lab: Path) -> str:
    """Say which of the things that jobs need does not work in a folder, or return ""."""
    trials: dict[str, Callable[[Path], object]] = {
        "locks": _lock_twice,
        "symbolic links": lambda file: file.with_name("symbolic").symlink_to(file),
        "hard links": lambda file: os.link(file, file.with_name("hard")),
    }
    tried = "writes"
    try:
        with tempfile.TemporaryDirectory(prefix="doctor-", dir=lab, ignore_cleanup_errors=True) as folder:
            (file := Path(folder, "file")).write_text("?")
            for tried, trial in trials.items():  # noqa: B007
                trial(file)
    except OSError as error:
        return f"{tried} do not work: {error.strerror or error}"
    return ""


def _lock_twice(file: Path) -> None:
    held = [lock for lock in (try_lock(file), try_lock(file)) if lock is not None]
    for lock in held:
        os.close(lock)
    if len(held) != 1:
        raise OSError("one does not keep out another")
