"""How a lab passes from one Slurm allocation to the next. See allocation.py."""

import glob
import json
import os
import secrets
import shutil
import subprocess
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Literal

import psutil

from tensorshare.core.errors import InputError
from tensorshare.hook._tensorshare_files import FOLDER_VARIABLE
from tensorshare.runtime.allocation import TENANTS, Allocation, Tenant, has_step, view
from tensorshare.runtime.hardware import booking

SILENT_S = 60.0  # Where Slurm cannot be asked, a tenant has gone once it has shown no life for this long.
_PATIENCE_S = 120.0  # An allocation waits this long for one that may be on its way out.
_GRACE_S = 8.0  # Keepers have this long to end their jobs, once their allocation has ended.

Standing = Literal["running", "unsure", "requeued", "over"]


def local_folder(us: Allocation) -> Path:
    """Return a folder of this allocation's on the node's own disk. TMPDIR may be on a shared one."""
    folder = booking.folder() / f"slurm-{us.job}-{us.restart}-{us.node}@{us.cluster}"
    if not folder.exists():  # Slurm kills an allocation's last processes, so the next one clears up.
        earlier = list(folder.parent.glob(f"slurm-*@{glob.escape(us.cluster)}"))
        if earlier and (states := job_states()) is not None:
            for path in (path for path in earlier if path.name.split("-")[1] not in {*states, us.job}):
                shutil.rmtree(path, ignore_errors=True)
        folder.mkdir(0o700, exist_ok=True)
    return folder


def job_states() -> dict[str, str] | None:
    """Return the state of each of this user's Slurm jobs that has not ended, or None if that is unknown."""
    command = ["squeue", "--all", "--noheader", f"--user={os.getuid()}", "--format=%A %T"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):  # A container may not have Slurm's commands.
        return None
    return dict(line.strip().partition(" ")[::2] for line in done.stdout.splitlines())


def standing(lab: Path, tenant: Tenant, states: dict[str, str] | None) -> Standing:
    """Say whether a tenant's allocation still runs, given `job_states`."""
    theirs, us = tenant.allocation, Allocation.of(os.environ)
    if us and (us.cluster, us.job) == (theirs.cluster, theirs.job):
        return "running" if us.restart == theirs.restart else "over"
    if states is None or (us and us.cluster != theirs.cluster):
        return "over" if time.time() > _touched_at(lab, tenant) + SILENT_S else "unsure"
    if (state := states.get(theirs.job)) is None:
        return "over"
    if state == "PENDING" or state.startswith("REQUEUE"):
        return "requeued"
    return "unsure" if state == "COMPLETING" else "running"


def settled(lab: Path, tenant: Tenant, states: dict[str, str] | None) -> Standing:
    """Return a tenant's `standing`, but first wait for one that is unsure to go, or to show life."""
    give_up_at, touched_at = time.monotonic() + _PATIENCE_S, _touched_at(lab, tenant)
    while (found := standing(lab, tenant, states)) == "unsure":
        has_shown_life = _touched_at(lab, tenant) != touched_at
        is_completing = (states or {}).get(tenant.allocation.job) == "COMPLETING"
        if time.monotonic() > give_up_at or (has_shown_life and not is_completing):
            return "running"
        time.sleep(2)
        states = states and job_states()
    return found


def _touched_at(lab: Path, tenant: Tenant) -> float:
    with tenant.file(lab).open() as file:  # NFS answers from its cache, unless the file is opened.
        return os.fstat(file.fileno()).st_mtime


def follow(lab: Path, last: Tenant | None, us: Allocation, script: str = "") -> bool:
    """Become a lab's tenant after `last`, which has gone. Return False if another has been quicker."""
    number, name = last.number + 1 if last else 1, secrets.token_hex(6)
    tenant = Tenant(number, us, str(local_folder(us) / name), script, view() if has_step(us.job) else "")
    (lab / TENANTS).mkdir(0o700, exist_ok=True)
    (draft := lab / TENANTS / f"draft-{name}").write_text(json.dumps(tenant[1:]))
    try:
        with suppress(FileExistsError):  # Over NFS, this error can also follow a link that was made.
            os.link(draft, tenant.file(lab))
    finally:
        draft.unlink()
    return Allocation(*json.loads(tenant.file(lab).read_text())[0]) == us


def claim(lab: Path) -> Tenant:
    """Make this process's allocation a lab's tenant, unless it is, and return that.

    Raises:
        InputError: This process is in no allocation, or another that still runs has the lab.
    """
    us = Allocation.of(os.environ)
    while (last := Tenant.of(lab)) is None or not last.is_us:
        if us is None or (last and last.allocation == us):
            raise InputError(
                f"The lab {lab} was made under Slurm, so it can only be read from outside an allocation. "
                "Run this with srun or sbatch, or end a running allocation with scancel."
            )
        if last and settled(lab, last, job_states()) == "running":
            raise InputError(
                f"The lab {lab} is in use by {last.allocation}, so it can only be read from here. "
                "Wait for that job to end, or leave the folder out to get a lab of this job's own."
            )
        follow(lab, last, us)
    return last


def end_processes(lab: Path, allocation: Allocation) -> None:
    """End the supervisor, agents, keepers and jobs that an allocation has left of a lab on this machine."""
    helpers, rest = list[psutil.Process](), list[psutil.Process]()
    for process in psutil.process_iter(["cmdline", "environ"]):
        words, env = process.info["cmdline"] or [], process.info["environ"] or {}
        if process.pid == os.getpid() or Allocation.of(env) != allocation:
            continue
        if Path(env.get(FOLDER_VARIABLE, "")).is_relative_to(lab):
            rest.append(process)
        elif any(a.startswith("tensorshare.") and Path(b).is_relative_to(lab) for a, b in pairwise(words)):
            helpers.append(process)  # Each is a module whose first argument is the lab, or a job's folder.
    for helper in helpers:
        with suppress(psutil.Error):
            rest += helper.children(recursive=True)
            helper.terminate()
    for process in (*psutil.wait_procs(helpers, _GRACE_S)[1], *rest):
        with suppress(psutil.Error):
            process.kill()
