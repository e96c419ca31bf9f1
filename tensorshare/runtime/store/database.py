"""The store's SQLite file: opening it, transactions, and errors that name their cause."""

import os
import shutil
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorshare.core.errors import TensorShareError
from tensorshare.runtime import tenancy
from tensorshare.runtime.allocation import Tenant
from tensorshare.runtime.protocol import PROTOCOL
from tensorshare.runtime.store import copies, migrations, schema
from tensorshare.runtime.store.locks import FileLocks

PATIENCE_S = 60.0  # A write waits this long for another writer to finish.
_EXITING_S = 2.0  # A migration waits this long for processes that may be on their way out.
_RESERVE_BYTES = 2**20
_READS = ("SELECT", "WITH", "PRAGMA")


class StoreBusy(TensorShareError):
    """Another connection has kept this one from writing."""


class Database:
    """A connection to a lab's SQLite file, which it creates or migrates as needed.

    It is safe to use from several threads. Errors of SQLite and of the disk are raised as TensorShareError.

    Under Slurm, the connection is to one of the `copies`. A process outside the lab's tenant is a *visitor*.
    It reads what was last published, and its first write makes its allocation the tenant, or else fails.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / copies.FILE
        self._lock = threading.RLock()
        self._visit: copies.Visit | None = None
        self._publisher: copies.Publisher | None = None
        with self._explained():
            if (tenant := Tenant.of(folder)) is None:
                self._open()
            elif tenant.is_us:
                self._move_in(tenant)
            else:
                self.connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
                weakref.finalize(self, self.connection.close)
                self._visit = copies.Visit(folder, self.connection)
                self._version()

    @property
    def is_visitor(self) -> bool:
        """Whether the lab is under Slurm, and this connection only reads what has been published."""
        return self._visit is not None

    def claim(self) -> None:
        """Stop being a visitor, or raise `InputError` if that cannot be."""
        with self._lock, self._explained():
            if self._visit:
                self._move_in(tenancy.claim(self.folder))

    def publish(self) -> None:
        """Under Slurm, see to it that all that has been written will outlast the allocation."""
        if self._publisher:
            self._publisher.publish()

    def _move_in(self, tenant: Tenant) -> None:
        self._file, self._visit = copies.move_in(self.folder, tenant), None
        self._open()
        self._publisher = copies.publisher(self.folder, tenant)

    def _open(self) -> None:
        with self._explained():
            # An existing file is left alone, since closing any descriptor of it would drop SQLite's locks.
            if not self._file.exists():
                self._file.touch(0o600)
            if hasattr(os, "getuid") and self._file.stat().st_uid != os.getuid():
                raise TensorShareError(f"{self._file} is another user's. Each user needs a lab of their own.")
            self._maintain_reserve()
            self.connection = sqlite3.connect(
                self._file, PATIENCE_S, isolation_level=None, check_same_thread=False
            )
            locks = FileLocks.join(self._file)
        weakref.finalize(self, locks.close, self.connection)
        if (version := self._version()) == 0:
            self._create()
        elif version < PROTOCOL:
            self._migrate()
        # With a write-ahead log, a reader never delays the supervisor. Switching to it needs the file
        # to itself and does not wait, so whoever finds it in use leaves that to the next one in.
        with suppress(sqlite3.OperationalError):
            self.connection.execute("PRAGMA journal_mode = WAL")
        self.rows("PRAGMA synchronous = NORMAL")
        self._version()  # The first read after the switch opens the log.
        if self.rows("PRAGMA journal_mode") == [("wal",)]:
            locks.hold(self._file)

    def _maintain_reserve(self) -> None:
        """Set some disk space aside, and free it once the disk is full, since even reading takes a little."""
        reserve, free = self._file.with_name("lab.reserve"), shutil.disk_usage(self._file.parent).free
        if free < _RESERVE_BYTES // 4:
            reserve.unlink(missing_ok=True)
        elif free > 4 * _RESERVE_BYTES and not reserve.exists():
            reserve.touch(0o600)
            reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # A file of zeros might take up no space.

    def _version(self) -> int:
        version = self.number("PRAGMA user_version")
        if version > PROTOCOL:
            raise TensorShareError(
                f"{self._file} has schema version {version}, and this tensorshare reads up to {PROTOCOL}. "
                "Upgrade tensorshare or, if you have, restart this program or the notebook's kernel."
            )
        return version

    def _create(self) -> None:
        with self.transaction():
            if self._version() != 0:  # Another process has just created the tables.
                return
            if self.rows("SELECT 1 FROM sqlite_master"):
                raise TensorShareError(f"{self._file} is another program's database. Choose another folder.")
            if self.rows("PRAGMA journal_mode") != [("wal",)]:
                # A deleted store may have left the index of its log, and a program may still have it locked.
                Path(f"{self._file}-shm").unlink(missing_ok=True)
            for statement in (*schema.TABLES, f"PRAGMA user_version = {PROTOCOL}"):
                self.rows(statement)

    def _migrate(self) -> None:
        give_up_at = time.monotonic() + _EXITING_S
        while obstacle := self._try_to_migrate():
            if time.monotonic() > give_up_at:
                raise TensorShareError(obstacle)
            time.sleep(0.1)

    def _try_to_migrate(self) -> str:
        """Bring the lab up to this protocol, or else say why that cannot be done yet."""
        with self.transaction():
            if (stored := self._version()) == PROTOCOL:  # Another process has been quicker.
                return ""
            open_jobs = dict(self.rows(f"SELECT id, name FROM jobs WHERE {schema.OPEN}"))
            if obstacle := migrations.obstacle(self.folder, open_jobs):
                return obstacle
            migrations.update_launches(self.folder, open_jobs)
            for version in range(stored, PROTOCOL):
                for statement in (*schema.MIGRATIONS[version], f"PRAGMA user_version = {version + 1}"):
                    self.rows(statement)
            migrations.mask_secrets(self.connection)
            return ""

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TensorShareError:
            raise
        except (sqlite3.Error, OSError) as error:
            full = self._file.parent.is_dir() and shutil.disk_usage(self._file.parent).free < _RESERVE_BYTES
            cause = f"its disk is full ({error})" if full else error
            busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            kind = StoreBusy if busy else TensorShareError
            raise kind(f"Cannot use the lab's store {self._file}: {cause}.") from error

    def rows(self, sql: str, *values: object) -> list[Any]:
        """Run one statement, and return its rows."""
        with self._lock, self._explained():
            if self._visit and (self.connection.in_transaction or sql.lstrip().startswith(_READS)):
                self._visit.refresh()
            elif self._visit:
                self.claim()
            return self.connection.execute(sql, values).fetchall()

    def column(self, sql: str, *values: object) -> list[Any]:
        """Run a query of one column, and return its values."""
        return [value for (value,) in self.rows(sql, *values)]

    def number(self, sql: str) -> int:
        """Run a query whose result is one whole number, and return that."""
        return int(self.rows(sql)[0][0])

    def last_id(self) -> int:
        """Return the id of the row that was inserted last."""
        return self.number("SELECT last_insert_rowid()")

    @contextmanager
    def transaction(self, must_last: bool = True) -> Iterator[None]:
        """Commit all of the writes in the block together, or none of them if it raises.

        Args:
            must_last: If this is False, a visitor writes to its own copy.
        """
        if must_last:
            self.claim()
        with self._lock, self._explained(), self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            self._version()  # A newer tensorshare may have migrated the store since it was opened.
            yield

    @contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        """Within the block, wait only so many seconds for another writer before failing."""
        self.rows(f"PRAGMA busy_timeout = {round(1000 * seconds)}")
        try:
            yield
        finally:
            self.rows(f"PRAGMA busy_timeout = {round(1000 * PATIENCE_S)}")

    def is_locked(self, seconds: float) -> bool:
        """Tell whether another connection keeps this one from writing for so many seconds."""
        with self._lock, self.impatient(seconds):
            try:
                with self.transaction():
                    return False
            except TensorShareError as error:
                return isinstance(error, StoreBusy)

    def version_of_others(self) -> int:
        """Return a number that changes whenever another connection has written."""
        return self.number("PRAGMA data_version")

    def faults(self) -> list[str]:
        """Return the faults that SQLite's own integrity check finds."""
        return [fault for fault in self.column("PRAGMA integrity_check") if fault != "ok"]
