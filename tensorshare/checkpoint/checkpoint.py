"""`ts.Checkpoint`, which lets a training script be suspended, and resumed on any device.

It runs inside the job, and communicates through files in the job's folder. It keeps `offer` up to date, and
looks for `leave` between iterations. On finding that, it saves into `checkpoints/` and then makes `saved`,
at which the keeper, the process that watches over the job, ends it.
"""

import copy
import hashlib
import json
import os
import pickle
import sys
import time
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from tensorshare.checkpoint import randomness
from tensorshare.checkpoint.agreement import find_ranks
from tensorshare.core.arguments import check_positive
from tensorshare.core.errors import InputError
from tensorshare.hook import installed
from tensorshare.hook._tensorshare_files import DRY_RUN_VARIABLE, SUSPEND_VARIABLE, JobFiles, this_job

FORMAT = 1
LOOK_EVERY_S = 0.05

Item = TypeVar("Item")


@dataclass
class _LoopPosition:
    """How far one of the script's loops has come.

    Attributes:
        turn: The loop's index among those begun directly inside the same outer iteration, or at top level.
        done: The number of items that it has finished.
        random: The random states as it began, which decide the order of a shuffled loader.
        inner: The number of loops that have begun directly inside its present iteration.
    """

    turn: int
    done: int
    random: list[Any]
    inner: int = 0


class Checkpoint:
    """A training script's state, which is saved at each suspension and restored on the next start.

    Make it once the model and optimizer exist, and wrap the script's loops in `loop`. With several ranks,
    make it after `init_process_group`. A dry run neither reads nor writes the file.

    Args:
        parts: Anything with `state_dict` and `load_state_dict`, a dict of values, or a random generator.
            The global random states of Python, numpy and torch are always saved. If a loader has a
            generator of its own for all epochs, give that too.
        every_s: Also save this often, so that a retry after a crash loses no more than that.
        path: The file to save to. The default is one in the job's folder, so that outside a run nothing
            is saved. The file is a pickle, so load only your own.

    Raises:
        InputError: If a part cannot be saved, or the file is unreadable or holds other kinds of parts.

    Example:
        >>> checkpoint = ts.Checkpoint(model, optimizer, scheduler, scaler)
        >>> for epoch in checkpoint.loop(range(10)):
        ...     for batch in checkpoint.loop(loader):
        ...         train_step(batch)
    """

    def __init__(
        self, *parts: Any, every_s: float = 600.0, path: str | os.PathLike[str] | None = None
    ) -> None:
        if every_s != float("inf"):
            check_positive(every_s=every_s)
        parts = tuple(part for part in parts if part is not None)  # A scaler that is switched off is None.
        for part in parts:
            if not (
                hasattr(part, "load_state_dict") or isinstance(part, dict) or randomness.is_generator(part)
            ):
                raise InputError(
                    f"Checkpoint cannot save a {type(part).__name__}: it has no state_dict. "
                    "Keep plain values in a dict, and give that."
                )
        self._parts = [part for part in parts if not randomness.is_generator(part)]
        self._generators = [part for part in parts if randomness.is_generator(part)]
        dry_run, job = DRY_RUN_VARIABLE in os.environ, this_job()
        rank, self._ranks = find_ranks()
        self._path = None if dry_run else _file(path, job, rank)
        # The first rank on each machine writes the offer for all of the ranks there.
        self._writes_offer = int(os.environ.get("LOCAL_RANK", rank)) == 0
        suspendable = os.environ.get(SUSPEND_VARIABLE) != "never"
        self._job = job if job.path and suspendable and not dry_run else None
        self._every_s, self._saved_at, self._looked_at = every_s, time.monotonic(), 0.0
        self._asked = False
        # The first position stands for the script itself, and the others for the loops that it is in.
        self._positions = [_LoopPosition(0, 0, [])]
        self._saved = self._latest(self._path) if self._path else None
        self._number = self._saved["number"] if self._saved else 0  # This is the latest save's number.
        self._offer: dict[str, Any] = {"steps": self._saved["steps"] if self._saved else 0, "open": False}
        if self._saved:
            self._restore_parts(self._saved)
        self._update_offer()

    def _latest(self, path: Path) -> dict[str, Any] | None:
        """Return the state of the latest save, or None if there is none.

        A rank's new file replaces its old one only once every rank's is whole. A rank that was killed just
        before that is one save behind, and catches up here from its partial file.
        """
        saved = _read(path) if path.exists() else None
        if self._ranks is None:
            return saved
        [newest] = self._ranks.most(own := saved["number"] if saved else 0)
        if own == newest:
            return saved
        if not _partial(path).exists() or (saved := _read(_partial(path)))["number"] != newest:
            raise InputError(f"{path} is behind the other ranks' files. Delete them all to start afresh.")
        _partial(path).replace(path)
        return saved

    def loop(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items from where the job left off. The job may be suspended after any iteration.

        Loops can be nested. On resuming, a loader is read again up to its position, from the same random
        state, so that its order is the same.

        Example:
            >>> totals = {"sum": 0}
            >>> checkpoint = ts.Checkpoint(totals)
            >>> for number in checkpoint.loop(range(100)):
            ...     totals["sum"] += number
        """
        outer, own = self._positions[-1], [*self._generators, *randomness.generators_of(items)]
        turn, outer.inner = outer.inner, outer.inner + 1
        saved = _LoopPosition(**self._saved["places"][len(self._positions) - 1]) if self._saved else None
        if saved and turn < saved.turn:
            return  # This loop had already ended when the checkpoint was saved.
        position = saved or _LoopPosition(turn, 0, randomness.state(own))
        if saved:
            randomness.restore(saved.random, own)
        iterator: Iterator[Any] = iter(items[position.done :] if isinstance(items, range) else items)
        if not isinstance(items, range):
            deque(islice(iterator, position.done), maxlen=0)
        position.inner = 0
        self._positions.append(position)
        depth = len(self._positions) - 1
        try:
            if self._saved and len(self._saved["places"]) == depth:
                # Restore the parts again, since the code that led here has run a second time.
                self._restore_parts(self._saved)
                randomness.restore(self._saved["random"], own)
                self._saved = None
            if depth == 1:
                self._update_offer(open=True)
            for item in iterator:
                yield item
                if self._saved:
                    raise InputError(f"{self._path} was saved in a loop that the script no longer reaches.")
                position.done, position.inner = position.done + 1, 0
                self._between_iterations(own)
        finally:
            del self._positions[depth:]
            if depth == 1:
                self._update_offer(open=False)

    def _between_iterations(self, own: list[Any]) -> None:
        """Save if a suspension is requested or a save is due. If the save fails, the training goes on."""
        if self._path is None:
            return
        if (now := time.monotonic()) >= self._looked_at + LOOK_EVERY_S:
            self._looked_at, self._asked = now, self._job is not None and Path(self._job.leave).exists()
        asked, due = self._asked, now >= self._saved_at + self._every_s
        if self._ranks:
            asked, due = self._ranks.any(asked, due)
        if not (asked or due):
            return
        self._asked = False
        self._update_offer(saving=True)
        try:
            self._save(self._path, own)
        except (OSError, RuntimeError) as error:  # A full disk is a RuntimeError in torch.
            print(f"tensorshare: no checkpoint was saved, and training goes on: {error}", file=sys.stderr)
            self._update_offer(saving=False, open=False)
            if self._job:
                Path(self._job.leave).unlink(missing_ok=True)
        else:
            if asked:
                sys.stdout.flush()
                installed().leave(this_job().saved)
            self._update_offer(saving=False, open=True, save_s=time.monotonic() - now)
        self._saved_at = time.monotonic()

    def _save(self, path: Path, own: list[Any]) -> None:
        """Write the state to a partial file, which replaces `path` once every rank has written its own."""
        state = {
            "format": FORMAT,
            "number": self._number + 1,
            "steps": self._offer["steps"] + installed().watcher.steps,
            "kinds": [type(part).__name__ for part in self._parts],
            "parts": [part.state_dict() if hasattr(part, "state_dict") else part for part in self._parts],
            "random": randomness.state(own),
            "places": [vars(position) for position in self._positions[1:]],
        }
        partial, written = _partial(path), False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)  # It may be linked to an earlier attempt's file.
            with partial.open("wb") as file:
                (sys.modules["torch"].save if "torch" in sys.modules else pickle.dump)(state, file)
                file.flush()
                os.fsync(file.fileno())
            written = True
        finally:
            any_failed = self._ranks.most(not written)[0] if self._ranks else not written
            if any_failed and partial.exists():
                partial.unlink()
        if any_failed:
            raise OSError("another rank could not save")
        self._number += 1
        partial.replace(path)

    def _restore_parts(self, state: dict[str, Any]) -> None:
        kinds = [type(part).__name__ for part in self._parts]
        if kinds != state["kinds"]:
            raise InputError(
                f"{self._path} holds {', '.join(state['kinds']) or 'nothing'}, not {', '.join(kinds)}. "
                "Delete it to start afresh."
            )
        for part, saved in zip(self._parts, state["parts"], strict=True):
            if hasattr(part, "load_state_dict"):
                part.load_state_dict(saved)
            else:
                part.clear()
                part.update(copy.deepcopy(saved))

    def _update_offer(self, **changes: Any) -> None:
        """Rewrite the file `offer`, which says whether the job can be suspended and how its saving stands."""
        self._offer |= changes
        if self._job and self._writes_offer:
            with suppress(OSError):  # A full disk or a deleted lab must not end the training.
                (draft := Path(self._job.offer_draft)).write_text(json.dumps(self._offer))
                draft.replace(self._job.offer)


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _file(path: str | os.PathLike[str] | None, job: JobFiles, rank: int) -> Path | None:
    """Return the path of this rank's checkpoint, or None outside a run if the user gave no `path`."""
    if path is not None:
        given = Path(path).expanduser().resolve()
        return given if rank == 0 else given.with_name(f"{given.name}.{rank}")
    # The name depends on the script and its arguments, since one job may run several scripts.
    # The working folder is left out of it, since that may differ between machines.
    words = [word.replace(str(Path.cwd()), ".") for word in sys.argv]
    name = hashlib.sha256(json.dumps([*words, rank]).encode()).hexdigest()[:16]
    return Path(job.checkpoints, name) if job.path else None


def _read(path: Path) -> dict[str, Any]:
    torch = sys.modules.get("torch")
    try:
        with path.open("rb") as file:
            by_torch = torch and zipfile.is_zipfile(path)
            state = torch.load(file, "cpu", weights_only=False) if torch and by_torch else pickle.load(file)
    except Exception as error:
        raise InputError(f"{path} is not a checkpoint that can be read: {error}") from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise InputError(f"{path} was not saved by this version of ts.Checkpoint. Give another path.")
    return state
