"""The lab's SQLite file. All SQL is here."""

from tensorshare.runtime.store.store import JobRow, RunRow, Store

__all__ = ["JobRow", "RunRow", "Store"]
