"""File locks, log tails, and writes that lose nothing."""

import os
from collections.abc import Sequence
from pathlib import Path

from tensorshare.core.errors import InputError


def hold_lock(descriptor: int) -> None:
    """Lock a file until the last copy of `descriptor` is closed. Raises BlockingIOError if it is taken.

    A process holds one for as long as it lives, which says "alive" without trusting a process id.
    """
    import fcntl  # not on Windows, where the package must still import

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock, or None if it is taken."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        hold_lock(descriptor)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def replace_files(contents: Sequence[tuple[str | os.PathLike[str], bytes]]) -> None:
    """Write all of the files. If one cannot be written, those that were there stay as they were."""
    paths = [Path(path).expanduser().resolve() for path, _ in contents]
    if len(set(paths)) < len(paths):
        raise InputError(f"Two files cannot both be written to {paths[0]}.")
    drafts = {}
    try:
        for path, (_, data) in zip(paths, contents, strict=True):
            if path.is_dir():
                raise InputError(f"Cannot write {path}: it is a folder.")
            draft = path.with_name(f".{path.name}.{os.getpid()}")
            with draft.open("wb") as file:
                drafts[path] = draft
                file.write(data)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def read_log(path: Path, lines: int | None = None) -> str:
    """A log, or its last `lines`. Of a progress bar that redraws itself, only the last state is kept."""
    if not path.exists():
        return ""
    with path.open("rb") as log:
        if lines is not None:
            log.seek(max(0, path.stat().st_size - max(8192, 500 * lines)))
        text = log.read().decode(errors="replace")
    rows = [row.rstrip("\r").rpartition("\r")[2] for row in text.rstrip("\n").split("\n")]
    return "\n".join(rows if lines is None else rows[max(0, len(rows) - lines) :])
