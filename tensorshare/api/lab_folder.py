"""Chooses and makes a lab's folder. Under Slurm, the default is one that the same script gets again."""

import glob
import itertools
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import platformdirs

from tensorshare.core.errors import InputError
from tensorshare.core.job import digest_of
from tensorshare.runtime import tenancy
from tensorshare.runtime.allocation import TENANTS, Allocation, Tenant, processes
from tensorshare.runtime.store import copies

SLURM_LABS = "tensorshare-labs"  # This is made in the folder from which the Slurm job was submitted.


def prepared(path: str | os.PathLike[str] | None) -> Path:
    """Return the lab's folder, which is made if need be. A new one in an allocation gets that as tenant."""
    us, folder = Allocation.of(os.environ), None
    try:
        if path is None and us:
            folder = Path(os.environ.get("SLURM_SUBMIT_DIR", ""), SLURM_LABS).resolve()
            return _of_allocation(folder, us)
        if path is None:  # Each machine has its own, since a cluster's nodes often share a home folder.
            path = platformdirs.user_data_path("tensorshare") / platform.node()
        _make(folder := Path(path).expanduser().resolve())
        if us and not (folder / copies.FILE).exists() and not Tenant.of(folder):
            tenancy.follow(folder, None, us)
    except OSError as error:
        raise InputError(f"Cannot use {folder} as the lab's folder: {error.strerror}.") from error
    return folder


def nearby() -> str:
    """Return a sentence that names the labs which Slurm jobs have left in the working folder, or ""."""
    labs = sorted(Path(SLURM_LABS).glob(f"*/{TENANTS}"), key=lambda path: path.stat().st_mtime)
    names = ", ".join(str(path.parent) for path in labs[:-6:-1])
    return (
        names and f" For that of a Slurm job, give its folder as the lab: {names}{', ...' * (len(labs) > 5)}."
    )


def _make(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(folder.iterdir()):  # A folder that already holds files keeps its permissions.
        folder.chmod(0o700)


def _of_allocation(root: Path, us: Allocation) -> Path:
    """Return the lab that an allocation has taken, or else take one."""
    taken = tenancy.local_folder(us) / "lab"
    with suppress(OSError):
        if (tenant := Tenant.of(lab := taken.readlink())) and tenant.allocation == us:
            return lab
    root.mkdir(exist_ok=True)
    (root / ".gitignore").write_text("*\n")
    (root / ".nosnapshot").touch()
    lab = _take(root, us)
    taken.unlink(missing_ok=True)
    with suppress(FileExistsError):
        taken.symlink_to(lab)
    print(f"tensorshare: the lab of {us} is {lab}.", file=sys.stderr)
    return lab


def _take(root: Path, us: Allocation) -> Path:
    """Take a free lab of this job's name, or else a new one: NAME, then NAME+2, and so on.

    Several are free only if such jobs have run at once. The best is that of the same job, or the same script.
    """
    script, arguments = _batch_script(us)
    name = _name(arguments)
    found = [root / name, *sorted(root.glob(f"{glob.escape(name)}+*"))]
    tenants = {lab: tenant for lab in found if (tenant := Tenant.of(lab))}
    states = tenancy.job_states() if tenants else None

    def fit(lab: Path) -> tuple[bool, ...]:
        return (
            tenants[lab].allocation != us,
            tenants[lab].allocation.job != us.job,
            tenants[lab].script != script,
        )

    for lab in sorted(tenants, key=fit):
        if (last := tenants[lab]).allocation == us:
            return lab
        if tenancy.settled(lab, last, states) == "over" and tenancy.follow(lab, last, us, script):
            return lab
    fresh = (root / (f"{name}+{number}" if number > 1 else name) for number in itertools.count(1))
    for lab in (lab for lab in fresh if lab not in tenants):
        _make(lab)
        if (Tenant.of(lab) or not (lab / copies.FILE).exists()) and tenancy.follow(lab, None, us, script):
            break
    return lab


def _name(arguments: list[str]) -> str:
    """Name a lab after the job, and after whatever else gives one script other work to do."""
    env = os.environ
    name = re.sub(r"[^\w.-]+", "-", env.get("SLURM_JOB_NAME", ""))[:50].strip(".-") or "job"
    given = [*arguments, *(each for each in env.get("SLURM_EXPORT_ENV", "").split(",") if "=" in each)]
    task, node = env.get("SLURM_ARRAY_TASK_ID", ""), env.get("SLURM_NODEID", "0")
    return (
        name
        + f"-{digest_of(given)[-6:]}" * bool(given)
        + f"_{task}" * bool(task)
        + f"@{node}" * (node != "0")
    )


def _batch_script(us: Allocation) -> tuple[str, list[str]]:
    """Return a digest of the job's batch script, less its comments, and the script's arguments."""
    for _, words in processes():
        for at, word in enumerate(words):
            if word.endswith(f"/job{us.job:0>5}/slurm_script"):
                with suppress(OSError):
                    lines = Path(word).read_text(errors="replace").splitlines()
                    return digest_of([line for line in lines if not line.startswith("#")]), words[at + 1 :]
    return "", []
