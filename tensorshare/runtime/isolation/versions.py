"""Settles the files of a job that has ended, as if the jobs had run in turn.

Each job's version of a file that several have written goes to its output folder, and the version of the last
job in order to the real path.
"""

import os
from contextlib import suppress
from pathlib import Path

from tensorshare.runtime.isolation.claims import SET_UP, Claims, link_at, number_of, set_link, versions_of
from tensorshare.runtime.keeper.folder import JobFolder, exists

_KEY = slice(1, 17)
_MOST_NAMED = 3


def reopen(folder: JobFolder) -> None:
    """Take an earlier attempt's versions back from the output folder, where the job itself may write."""
    versions = versions_of(folder)
    for key, (path, _) in _written(versions).items():
        kept, own = link_at(versions / "private" / key), _own(versions, path)
        if kept and kept != str(own):
            own.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # The user has deleted it.
                Path(kept).rename(own)
            set_link(versions / "private" / key, str(own))


def own_version(folder: JobFolder, path: Path) -> Path | None:
    """Return a job's private version of a file, if it has one that is yet to be settled."""
    own = _own(versions_of(folder), Path(os.path.realpath(path)))
    return own if exists(own) else None


def loaded_files(folder: JobFolder) -> set[Path] | None:
    """Return the code and configuration that a job has read and not written, or None if that is unknown."""
    if not exists((versions := versions_of(folder)) / "loaded"):
        return None
    paths = (Path(link_at(link)) for link in (versions / "loaded").iterdir())
    sources = {
        path.parents[1] / f"{path.name.partition('.')[0]}.py" if path.parent.name == "__pycache__" else path
        for path in paths
    }
    return sources - {path for path, _ in _written(versions).values()}


def settle(folder: JobFolder) -> None:
    """Release the claims of a job whose processes have ended, and settle its files. This can be repeated."""
    claims, versions = Claims(folder.path.parents[1]), versions_of(folder)
    own = claims.path / versions.parent.name
    if link_at(own / "job") != str(folder.path.resolve()) or exists(own / "ended"):
        return
    try:
        (own / "ended").touch()
    except OSError:  # The disk is full, and a link needs no block.
        with suppress(OSError):
            (own / "ended").symlink_to(".")
    settlement, kept = _Settlement(folder, claims), []
    for key, (path, state) in _written(versions).items():
        try:
            with claims.locked(key):
                kept += [path] * settlement.settle(key, path, state == SET_UP)
        except OSError as error:
            folder.note(f"has a version of {path} that could not be put in place ({error})")
    if settlement.removed_folders and not claims.any_running():
        for path in sorted(settlement.removed_folders, reverse=True):
            with suppress(OSError):
                path.rmdir()
    if kept:
        names = sorted(str(_within(path, link_at(own / "cwd"))) for path in kept)
        listed = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
        folder.note(f"wrote {listed}, as another job did. Each job's version is in its out folder")


class _Settlement:
    """Settles one job's files, one by one.

    Attributes:
        removed_folders: The folders that the job removed for itself alone, since others were using them.
    """

    def __init__(self, folder: JobFolder, claims: Claims) -> None:
        self._claims, self._versions = claims, versions_of(folder)
        self._number, self._has_stepped = number_of(self._versions), any(folder.steps.glob("*"))
        self.removed_folders: list[Path] = []

    def settle(self, key: str, path: Path, is_of_set_up: bool) -> bool:
        """Settle one path, and tell whether the job has a version of it that another job has too."""
        own, next_link = _own(self._versions, path), self._claims.path / f"{key}.next"
        # A file from before the first step may be a data set that every job makes. Equal ones are kept once.
        may_be_data = is_of_set_up and self._has_stepped
        if link_at(self._versions / "private" / key) == str(own):
            if path.is_dir() and not path.is_symlink():
                self.removed_folders.append(path)
                return False
            if may_be_data and _are_equal(own, path):
                self._discard(self._number, key)
                return False
            if os.path.lexists(own):
                own.rename(kept := self._place_for(self._number, path))
                set_link(self._versions / "private" / key, str(kept))
            set_link(next_link, str(max(self._number, int(link_at(next_link) or 0))))
        is_contested = self._took_over(key, path, may_be_data)
        claim, successor = self._claims.on(key, path), int(link_at(next_link) or 0)
        is_contested |= bool(successor) or (os.path.lexists(next_link) and not may_be_data)
        if not (claim and claim.running):
            if claim and is_contested and not self._version(claim.holder, key):
                _copy(path, kept := self._place_for(claim.holder, path))
                set_link(self._versions_of(claim.holder) / "private" / key, str(kept))
            # A file with no claim is shared, or has been changed by someone who is no job.
            if successor and (successor >= claim.holder if claim else not os.path.lexists(path)):
                self._publish(successor, key, path)
            next_link.unlink(missing_ok=True)
        return os.path.lexists(self._version(self._number, key))

    def _took_over(self, key: str, path: Path, may_be_data: bool) -> bool:
        """Tell whether the job has replaced an ended job's version by another. If not, that is not kept."""
        if not (before := link_at(self._versions / "before" / key)):
            return False
        (self._versions / "before" / key).unlink()
        holder, latest = int(before[1:]), Path(self._version(self._number, key) or path)
        if os.path.lexists(latest) and not (
            may_be_data and _are_equal(Path(self._version(holder, key)), latest)
        ):
            return True
        if before[0] == "M":
            self._discard(holder, key)
        return False

    def _publish(self, number: int, key: str, path: Path) -> None:
        """Put a job's version at the real path."""
        if not os.path.lexists(version := self._version(number, key)):
            path.unlink(missing_ok=True)
        elif path.parent.is_dir():
            _copy(Path(version), path)
            set_link(self._claims.path / key, f"T{number}")

    def _discard(self, number: int, key: str) -> None:
        if version := self._version(number, key):
            (self._versions_of(number) / "private" / key).unlink()
            Path(version).unlink(missing_ok=True)

    def _versions_of(self, number: int) -> Path:
        return self._claims.of_job(number) / "versions"

    def _version(self, number: int, key: str) -> str:
        return link_at(self._versions_of(number) / "private" / key)

    def _place_for(self, number: int, path: Path) -> Path:
        """Make room for a job's version in its output folder. records.c chooses the same path."""
        out = self._versions_of(number).resolve(strict=True).with_name("out")
        inside = str(_within(path, link_at(self._claims.of_job(number) / "cwd"))).lstrip("/")
        kept = out / "versions" / inside if os.path.lexists(out / inside) else out / inside
        kept.parent.mkdir(parents=True, exist_ok=True)
        return kept


def _written(versions: Path) -> dict[str, tuple[Path, str]]:
    """Return by its key each path that a job has written, and the state in which it last did."""
    records = os.fsdecode((versions / "written").read_bytes()) if exists(versions / "written") else ""
    return {each[_KEY]: (Path(each[_KEY.stop :]), each[0]) for each in records.split("\0")[:-1]}


def _own(versions: Path, path: Path) -> Path:
    return Path(f"{versions}/own{path}")


def _within(path: Path, cwd: str) -> Path:
    return path.relative_to(cwd) if path.is_relative_to(cwd) else path


def _are_equal(one: Path, other: Path) -> bool:
    import filecmp

    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _copy(source: Path, target: Path) -> None:
    """Copy a file or a link. What was at the target stays unless the copy is whole."""
    import shutil

    draft = target.with_name(f".{os.getpid()}.tensorshare")
    try:
        shutil.copy2(source, draft, follow_symlinks=False)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
