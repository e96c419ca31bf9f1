"""File locks, text and log tails, and writes that lose nothing."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorshare.core.errors import InputError

MOST_MIB = 128  # of a text file that is read whole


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
    size = path.stat().st_size
    wanted = size if lines is None else min(size, max(8192, 500 * lines))
    if wanted > MOST_MIB << 20:
        raise InputError(f"That is over the limit of {MOST_MIB} MiB. Ask for fewer lines, or open {path}.")
    with path.open("rb") as log:
        log.seek(size - wanted)
        text = log.read().decode(errors="replace")
    rows = [row.rstrip("\r").rpartition("\r")[2] for row in text.rstrip("\n").split("\n")]
    return "\n".join(rows if lines is None else rows[max(0, len(rows) - lines) :])


def read_text(source: Any, label: str) -> tuple[str, str]:
    """Its name and its text."""
    if hasattr(source, "to_csv"):
        return label, source.to_csv(index=False)
    if isinstance(source, io.TextIOBase):
        return label, source.read().removeprefix("\ufeff")
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"{label} must be a path, an open text file or a DataFrame, not {type(source).__name__}."
        )
    path = Path(source).expanduser()
    try:
        if path.stat().st_size > MOST_MIB << 20:
            raise InputError(f"{path} is over the limit of {MOST_MIB} MiB.")
        return str(path), path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, CSV UTF-8)."
        ) from error
