"""Deleting old runs from a lab's store and folder. No link is followed, so nothing outside it is touched."""

import os
import shutil
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from tensorshare.runtime import finisher
from tensorshare.runtime.isolation.claims import SNAPSHOTS, link_at
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.store import Store
from tensorshare.runtime.store.past import EndedRun

_TRASH = "tensorshare-trash-"  # A folder whose name begins so holds the files of runs that have been deleted.


def old_runs(store: Store, before: float) -> list[EndedRun]:
    """Return the runs that ended before this Unix time, and whose `on_finish` command is over too."""
    return [run for run in store.past.runs_ended_before(before) if not finisher.is_running(store, run.id)]


def folders_of(lab: Path, run: EndedRun) -> list[Path]:
    """Return a run's folders, less any that a link in place of `jobs` or `runs` leads out of the lab."""
    paths = [*(JobFolder.of(lab, job).path for job in run.jobs), finisher.run_folder(lab, run.id)]
    inside = {parent for parent in {path.parent for path in paths} if not parent.is_symlink()}
    return [path for path in paths if path.parent in inside and os.path.lexists(path)]


def size_of(paths: Sequence[Path]) -> int:
    """Return the bytes in the files under these paths. A file with several names counts once."""
    sizes: dict[int, int] = {}
    for path in paths:
        for folder, _, names in () if path.is_symlink() else os.walk(path):
            for name in names:
                with suppress(OSError):
                    about = Path(folder, name).lstat()
                    sizes[about.st_ino] = about.st_size
    return sum(sizes.values())


def delete(store: Store, runs: Sequence[EndedRun], before: float) -> tuple[list[EndedRun], list[Path]]:
    """Delete those of these runs that are still old. Return them, and the folders that could not be removed.

    The folders are only moved while the store is locked, since removing them can take minutes.
    """
    lab, moved = store.folder, list[tuple[Path, Path]]()
    try:
        with store.transaction():
            still_old = {run.id: run for run in old_runs(store, before)}
            runs = [run for run in runs if still_old.get(run.id) == run]
            store.past.delete_runs([run.id for run in runs])
            if paths := [path for run in runs for path in folders_of(lab, run)]:
                trash = Path(tempfile.mkdtemp(prefix=_TRASH, dir=lab))
                for path in paths:
                    moved.append((path, path.rename(trash / f"{path.parent.name}-{path.name}")))
    except BaseException:
        for path, in_trash in moved:
            in_trash.rename(path)
        raise
    with store.transaction():  # This waits for any other call that may yet have to move its folders back.
        bins = [path for path in lab.glob(f"{_TRASH}*") if not path.is_symlink()]
    for path in bins:
        _remove(path)
    _remove_unused_snapshots(lab, before)
    return list(runs), [path for path in bins if path.exists()]


def _remove_unused_snapshots(lab: Path, before: float) -> None:
    """Delete the snapshots that no job has, and that no submitter has taken since this Unix time."""
    if (lab / SNAPSHOTS).is_symlink():
        return
    used = {Path(link_at(JobFolder(path).snapshot)).name for path in lab.glob("jobs/*")}
    for path in lab.glob(f"{SNAPSHOTS}/*"):
        if path.name not in used and not path.is_symlink() and path.stat().st_mtime < before:
            _remove(path)


def discard_unstored(store: Store) -> None:
    """Delete what a submitter has written, its environment included, if it was killed before it committed.

    Call this in a transaction, since no other submitter can then be half way.
    """
    run, job = store.next_ids()
    if (unstored := finisher.run_folder(store.folder, run)).exists():
        _remove(unstored)
    folders = takewhile(lambda each: each.path.exists(), (JobFolder.of(store.folder, n) for n in count(job)))
    for folder in reversed(list(folders)):
        if not folder.device.exists():  # Otherwise the job has run, for a store that has been deleted.
            folder.close(done=True)
            _remove(folder.path)


def _remove(path: Path) -> None:
    """Remove a folder as far as that is possible, even if a job has made parts of it read-only."""
    for folder, names, _ in os.walk(path):
        for inner in (Path(folder, name) for name in names):
            with suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(stat.S_IRWXU)
    shutil.rmtree(path, ignore_errors=True)
