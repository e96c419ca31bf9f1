"""Helpers that lock files, read text and the ends of logs, and replace files without losing them."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from tensorshare.core.errors import InputError

MOST_MIB = 128  # This is the size limit of a text file that is read whole.
_BLOCK = 2**16  # A log's end is read in blocks of this size, and no more than two are kept of one row.
_MOST_ROWS = 50_000  # Nested progress bars begin a row at each redrawing. A tail reads only this many more.
_CURSOR = re.compile(r"(\r|\x1b\[\d*[AF])")  # These codes return to a row's start, or go up.


def hold_lock(descriptor: int) -> None:
    """Lock a file until the last copy of `descriptor` is closed.

    A process holds such a lock for as long as it lives, which shows that it is alive without trusting a
    process id.

    Raises:
        BlockingIOError: The lock is taken.
    """
    import fcntl  # Windows has no such module, and the package must still import there.

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def try_lock(path: Path) -> int | None:
    """Return a descriptor that holds the file's lock, or None if the lock is taken."""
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


def read_log(path: Path, lines: int | None = None, since: int = 0, until: int | None = None) -> str:
    """Return a log, or its last `lines`. A log that does not exist reads as empty.

    Only the last state of a progress bar that redraws itself is kept, and it counts as one line.

    Args:
        since, until: The offsets of the bytes between which to read. The default is the whole log.

    Raises:
        InputError: More than `MOST_MIB` would have to be read.
    """
    if not path.exists():
        return ""
    until = path.stat().st_size if until is None else until
    if min(until - since, until if lines is None else 500 * lines) > MOST_MIB << 20:
        raise InputError(f"That is over the limit of {MOST_MIB} MiB. Ask for fewer lines, or open {path}.")
    with path.open("rb") as log:
        if lines is None:
            log.seek(since)
            return "\n".join(_as_shown(log.read(until - since).split(b"\n")))
        earlier, rows = _rows_backwards(log.fileno(), since, until), list[bytes]()
        # One more line is read, since the first may be the remains of a bar.
        while len(shown := _as_shown(rows[::-1])) <= lines and len(rows) < lines + _MOST_ROWS:
            if not (more := list(islice(earlier, lines + 2 + len(rows)))):
                break
            rows += more
    return "\n".join(shown[max(0, len(shown) - lines) :])


def _rows_backwards(log: int, since: int, until: int) -> Iterator[bytes]:
    """Yield the rows of a file from its last, within `MOST_MIB`. A very long row loses its beginning."""
    since, row = max(since, until - (MOST_MIB << 20)), b""
    while until > since:
        size = min(_BLOCK, until - since)
        until -= size
        parts = os.pread(log, size, until).split(b"\n")
        parts[-1] = parts[-1] + row if len(row) < _BLOCK else row
        row = parts[0]
        yield from parts[:0:-1]
    yield row


def _as_shown(rows: Sequence[bytes]) -> list[str]:
    """Return the lines that a terminal would be left with after these rows, less empty ones at the end."""
    screen, at = list[str](), -1
    for row in rows:
        at, text = at + 1, row.decode(errors="replace")
        screen += [""] * (at == len(screen))
        for piece in _CURSOR.split(text) if "\x1b" in text else [text.rstrip("\r").rpartition("\r")[2]]:
            if _CURSOR.fullmatch(piece):
                at = at if piece == "\r" else max(0, at - int(piece[2:-1][:6] or 1))
            elif piece:
                screen[at] = piece
    while screen and not screen[-1]:
        screen.pop()
    return screen


def read_text(
    source: Any, label: str, encoding: str | None = None, most_mib: int = MOST_MIB
) -> tuple[str, str]:
    """Return the name and the text of a path, an open text file or a DataFrame, which is read as CSV.

    Args:
        label: The name, which is for messages, of a source that is not a path.
        encoding: The user's `encoding` argument. None means UTF-8, for a caller that has no such argument.

    Raises:
        InputError: The source is of another type, cannot be read, is too large or has another encoding.
    """
    if hasattr(source, "to_csv"):
        return label, source.to_csv(index=False)
    if not isinstance(source, str | os.PathLike | io.TextIOBase):
        raise InputError(
            f"{label} must be a path, an open text file or a DataFrame, not {type(source).__name__}."
        )
    try:
        if isinstance(source, io.TextIOBase):
            if len(text := source.read((most_mib << 20) + 1)) > most_mib << 20:
                raise InputError(f"{label}: the text is over the limit of {most_mib} MiB.")
            return label, text.removeprefix("\ufeff")
        path = Path(source).expanduser()
        label = str(path)
        if path.stat().st_size > most_mib << 20:
            raise InputError(f"{path} is over the limit of {most_mib} MiB.")
        return label, path.read_text(encoding=encoding or "utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"Cannot read {label}: {error.strerror or error}.") from error
    except (LookupError, TypeError) as error:
        raise InputError(f'encoding must be a name such as "utf-16", not {encoding!r}.') from error
    except UnicodeError as error:
        expected = getattr(source, "encoding", None) or encoding or "utf-8"
        hint = ' Or give its encoding: encoding="utf-16" from PowerShell, or encoding="cp1252" from Excel.'
        raise InputError(
            f"{label} is not {expected.upper()} text. Save it as UTF-8 (in a spreadsheet, CSV UTF-8)."
            + (hint if encoding else "")
        ) from error
