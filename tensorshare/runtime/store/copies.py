"""The copies of a store whose lab is under Slurm. SQLite never opens the one on the shared disk.

The lab's tenant works on a copy on its node's own disk, and *publishes* that to the lab's folder every few
seconds, and as each of its processes exits. Anyone else reads a copy in memory of what was last published.
"""

import atexit
import functools
import json
import os
import shutil
import sqlite3
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tensorshare.runtime import control, heartbeat, tenancy
from tensorshare.runtime.allocation import Tenant
from tensorshare.runtime.isolation.claims import Claims
from tensorshare.runtime.isolation.versions import settle
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.protocol import PROTOCOL
from tensorshare.runtime.store import schema

FILE = "lab.sqlite"
PUBLISH_EVERY_S = 5.0
_MOST_BUSY = 0.05  # Publishing a large store takes at most this share of the time.
_INTERRUPTED = "was interrupted: its Slurm allocation ended."
_NEVER_STARTED = "never started: its Slurm allocation ended."


def load(lab: Path, into: sqlite3.Connection) -> None:
    """Fill a database with the published store, in this protocol's form unless it has a later one."""
    if (lab / FILE).exists():
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, FILE)).write_bytes(_published(lab))
            with closing(sqlite3.connect(f"{copy.as_uri()}?immutable=1", uri=True)) as published:
                published.backup(into)
    [(version,)] = into.execute("PRAGMA user_version")
    steps = [schema.MIGRATIONS[each] for each in range(version, PROTOCOL)] if version else [schema.TABLES]
    for statements in steps:
        for statement in (*statements, f"PRAGMA user_version = {PROTOCOL}"):
            into.execute(statement)


def _published(lab: Path) -> bytes:
    try:
        return (lab / FILE).read_bytes()
    except OSError:  # Over NFS, a read fails if another node replaces the file meanwhile.
        time.sleep(0.2)
        return (lab / FILE).read_bytes()


def end_open_jobs(lab: Path, db: sqlite3.Connection) -> dict[int, str]:
    """Record the end of the jobs that were open when their allocation ended. Return their states, by id.

    None of them is left to start, since it has the devices and the environment of that allocation.
    """
    states, columns = {}, "id, cancel, prune, status"
    for job, cancel, prune, text in db.execute(f"SELECT {columns} FROM jobs WHERE {schema.OPEN}").fetchall():
        folder, status = JobFolder.of(lab, job), json.loads(text)
        end, has_begun = folder.read_exit(), status.get("device") or folder.device.exists()
        if cancel:
            status |= {"state": "done" if prune else "cancelled", "stopped": True, "resumed": True}
        elif end and end.code == 0 and not (end.suspended or end.error or folder.read_stop()):
            # Its last steps were not counted, so the lab must learn no length from it.
            status |= {"state": "done", "exit_code": 0, "resumed": True}
            status["device"] = status.get("device") or folder.device.read_text().split()[0]
        else:
            status |= {"state": "interrupted", "error": _INTERRUPTED if has_begun else _NEVER_STARTED}
        states[job] = status["state"]
        values = (states[job], json.dumps(status), job)
        db.execute("UPDATE jobs SET state = ?, status = ?, memo = NULL WHERE id = ?", values)
    db.execute("DELETE FROM finishers WHERE NOT started")
    db.execute("DELETE FROM holds")
    return states


def move_in(lab: Path, tenant: Tenant) -> Path:
    """Return the path of a tenant's own copy. Its first process makes that, and clears up after the last."""
    (file := Path(tenant.local, FILE)).parent.mkdir(0o700, parents=True, exist_ok=True)
    if not file.exists():
        with _locked(file.with_name("moving.lock")):
            if not file.exists():
                _make(lab, tenant, file)
    return file


def _make(lab: Path, tenant: Tenant, file: Path) -> None:
    if last := Tenant.of(lab, before=tenant.number):
        tenancy.end_processes(lab, last.allocation)
    (draft := file.with_name("draft")).unlink(missing_ok=True)
    draft.touch(0o600)
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        load(lab, db)
        is_readable = db.execute("PRAGMA user_version").fetchone() == (PROTOCOL,)
        for job, state in end_open_jobs(lab, db).items() if is_readable else ():
            with suppress(OSError):
                settle(JobFolder.of(lab, job))
            JobFolder.of(lab, job).close(done=state == "done")
        with closing(sqlite3.connect(draft)) as own:
            db.backup(own)
    Claims(lab).clear()
    # A file server may still hold the locks of a node that has died.
    for path in (lab / control.LOCK, lab / heartbeat.BEAT, *lab.glob("runs/*/*.lock")):
        path.unlink(missing_ok=True)
    for path in lab.glob("runs/*/on_finish.json"):
        path.unlink()
    draft.replace(file)


@contextmanager
def _locked(path: Path, wait: bool = True) -> Iterator[None]:
    import fcntl

    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A child that was forked meanwhile has the descriptor too.


class Publisher:
    """The thread by which one process keeps a lab's published store up to date."""

    def __init__(self, lab: Path, tenant: Tenant) -> None:
        self._lab, self._tenant, self._local, self._told = lab, tenant, Path(tenant.local), ""
        atexit.register(self.publish)
        threading.Thread(target=self._keep_publishing, name="tensorshare-publisher", daemon=True).start()

    def _keep_publishing(self) -> None:
        due_at = 0.0
        while self._local.exists():
            with suppress(OSError):
                os.utime(self._tenant.file(self._lab))
            time.sleep(PUBLISH_EVERY_S)
            if (began := time.monotonic()) >= due_at:
                self.publish(surely=False)
                due_at = began + (time.monotonic() - began) / _MOST_BUSY

    def publish(self, surely: bool = True) -> None:
        """Replace the published store. Unless `surely`, skip that if it is under way or needless."""
        mark = self._local / "published"
        try:
            if Tenant.of(self._lab) != self._tenant or not self._local.exists():
                return
            with _locked(self._local / "publishing.lock", wait=surely):
                stats = [
                    path.stat() for path in sorted(self._local.glob(f"{FILE}*")) if "shm" not in path.name
                ]
                state = str([(each.st_mtime_ns, each.st_size) for each in stats])
                if surely or not mark.exists() or mark.read_text() != state:
                    self._copy()
                    mark.write_text(state)
        except BlockingIOError:
            pass
        except (OSError, sqlite3.Error) as error:
            if str(error) != self._told:
                self._told = str(error)
                with suppress(OSError):
                    print(f"tensorshare: cannot save the queue to {self._lab}: {error}.", file=sys.stderr)

    def _copy(self) -> None:
        whole, draft = self._local / "whole", self._lab / f"{FILE}.{self._tenant.number}.new"
        whole.unlink(missing_ok=True)
        live = sqlite3.connect(f"{(self._local / FILE).as_uri()}?mode=rw", uri=True)
        with closing(live), closing(sqlite3.connect(whole)) as copy:
            live.backup(copy)
        draft.touch(0o600)
        with whole.open("rb") as source, draft.open("wb") as target:
            shutil.copyfileobj(source, target)
            target.flush()
            os.fsync(target.fileno())
        draft.replace(self._lab / FILE)
        whole.unlink()


publisher = functools.cache(Publisher)


class Visit:
    """Keeps a database in memory up to date with what a lab's tenant publishes."""

    def __init__(self, lab: Path, db: sqlite3.Connection) -> None:
        self._lab, self._db, self._loaded = lab, db, object()
        self._looked_at = self._asked_at = float("-inf")
        self._gone: Tenant | None = None

    def refresh(self) -> None:
        """Load the store again if it has changed. Once its tenant has gone, no job is shown as open."""
        if (now := time.monotonic()) < self._looked_at + 1 or self._db.in_transaction:
            return
        self._looked_at, tenant, file = now, Tenant.of(self._lab), self._lab / FILE
        if (state := (tenant, file.exists() and file.stat().st_mtime_ns)) != self._loaded:
            load(self._lab, self._db)
            self._loaded = state
        [(version,)] = self._db.execute("PRAGMA user_version")
        is_open = f"SELECT 1 FROM jobs WHERE {schema.OPEN} LIMIT 1"
        if not (tenant and version == PROTOCOL and self._db.execute(is_open).fetchall()):
            return
        if self._gone != tenant and now > self._asked_at + 15:  # Slurm's controller must not be asked often.
            self._asked_at = now
            if tenancy.standing(self._lab, tenant, tenancy.job_states()) in ("over", "requeued"):
                self._gone = tenant
        if self._gone == tenant:
            end_open_jobs(self._lab, self._db)
