"""`ts.Checkpoint`: the two lines that let a training script be suspended, and resumed on any device.

It runs in the job, and talks through the job's folder. It keeps `offer` up to date, looks for `leave`
between iterations, saves into `checkpoints/`, and then makes `saved`, on which the keeper ends the job.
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
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from tensorshare.checkpoint import randomness
from tensorshare.checkpoint.agreement import find_ranks
from tensorshare.core.arguments import check_positive
from tensorshare.core.errors import InputError
from tensorshare.hook import installed
from tensorshare.hook._tensorshare_hook import (
    CHECKPOINTS,
    FOLDER_VARIABLE,
    LEAVE,
    OFFER,
    SAVED,
    SUSPEND_VARIABLE,
)

FORMAT = 1
LOOK_EVERY_S = 0.05

Item = TypeVar("Item")


@dataclass
class _Place:
    """Where one loop stands."""

    turn: int  # among the loops that began directly inside the same iteration, or at the top
    done: int  # items
    random: list[Any]  # as it began, which decides the order of a shuffled loader
    inner: int = 0  # loops begun in this iteration


class Checkpoint:
    """Saves a script's state at each suspension, and now and then. Restores it on the next start.

    ```python
    checkpoint = ts.Checkpoint(model, optimizer, scheduler, scaler)
    for epoch in checkpoint.loop(range(10)):
        for batch in checkpoint.loop(loader):
            ...
    ```

    Args:
        parts: Anything with `state_dict` and `load_state_dict`, a dict of values, or a random generator.
            The global random states of Python, numpy and torch are always saved. If a loader has a
            generator of its own for all epochs, give that too.
        every_s: Also save this often, so that a retry after a crash loses no more.
        path: The file. Default: one in the job's folder; outside a run, nothing is then saved.
    """

    def __init__(
        self, *parts: Any, every_s: float = 600.0, path: str | os.PathLike[str] | None = None
    ) -> None:
        if every_s != float("inf"):
            check_positive(every_s=every_s)
        parts = tuple(part for part in parts if part is not None)  # a scaler that is switched off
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
        dry_run, folder = "TENSORSHARE_PROFILING" in os.environ, os.environ.get(FOLDER_VARIABLE)
        rank, self._ranks = find_ranks()
        self._path = None if dry_run else _file(path, folder, rank)
        self._speaks = int(os.environ.get("LOCAL_RANK", rank)) == 0  # for the ranks on its machine
        able = os.environ.get(SUSPEND_VARIABLE) != "never"
        self._folder = Path(folder) if folder and able and not dry_run else None
        self._every_s, self._saved_at, self._looked_at = every_s, time.monotonic(), 0.0
        self._asked = False
        self._places = [_Place(0, 0, [])]  # the script itself, and then each loop that it is in
        self._saved = self._latest(self._path) if self._path else None
        self._number = self._saved["number"] if self._saved else 0  # of the latest save
        self._told: dict[str, Any] = {"steps": self._saved["steps"] if self._saved else 0, "open": False}
        if self._saved:
            self._restore_parts(self._saved)
        self._tell()

    def _latest(self, path: Path) -> dict[str, Any] | None:
        """A rank's new file replaces its old one only once every rank's is whole."""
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
        """The items from where the job left off. It may be suspended before each. Loops can be nested.

        A loader is read again up to that point, from the same random state, so that its order is the same.
        """
        outer, own = self._places[-1], [*self._generators, *randomness.generators_of(items)]
        turn, outer.inner = outer.inner, outer.inner + 1
        saved = _Place(**self._saved["places"][len(self._places) - 1]) if self._saved else None
        if saved and turn < saved.turn:
            return  # it had ended
        place = saved or _Place(turn, 0, randomness.state(own))
        if saved:
            randomness.restore(saved.random, own)
        iterator: Iterator[Any] = iter(items[place.done :] if isinstance(items, range) else items)
        if not isinstance(items, range):
            deque(islice(iterator, place.done), maxlen=0)
        place.inner = 0
        self._places.append(place)
        depth = len(self._places) - 1
        try:
            if self._saved and len(self._saved["places"]) == depth:
                # Again, since the code that led here has run a second time.
                self._restore_parts(self._saved)
                randomness.restore(self._saved["random"], own)
                self._saved = None
            if depth == 1:
                self._tell(open=True)
            for item in iterator:
                yield item
                if self._saved:
                    raise InputError(f"{self._path} was saved in a loop that the script no longer reaches.")
                place.done, place.inner = place.done + 1, 0
                self._between_iterations(own)
        finally:
            del self._places[depth:]
            if depth == 1:
                self._tell(open=False)

    def _between_iterations(self, own: list[Any]) -> None:
        if self._path is None:
            return
        if (now := time.monotonic()) >= self._looked_at + LOOK_EVERY_S:
            self._looked_at, self._asked = now, self._folder is not None and (self._folder / LEAVE).exists()
        asked, due = self._asked, now >= self._saved_at + self._every_s
        if self._ranks:
            asked, due = self._ranks.any(asked, due)
        if not (asked or due):
            return
        self._asked = False
        self._tell(saving=True)
        try:
            self._save(self._path, own)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the second
            print(f"tensorshare: no checkpoint was saved, and training goes on: {error}", file=sys.stderr)
            self._tell(saving=False, open=False)
            if self._folder:
                (self._folder / LEAVE).unlink(missing_ok=True)
        else:
            if asked:
                sys.stdout.flush()
                installed().leave(SAVED)
            self._tell(saving=False, open=True, save_s=time.monotonic() - now)
        self._saved_at = time.monotonic()

    def _save(self, path: Path, own: list[Any]) -> None:
        state = {
            "format": FORMAT,
            "number": self._number + 1,
            "steps": self._told["steps"] + installed().steps_taken(),
            "kinds": [type(part).__name__ for part in self._parts],
            "parts": [part.state_dict() if hasattr(part, "state_dict") else part for part in self._parts],
            "random": randomness.state(own),
            "places": [vars(place) for place in self._places[1:]],
        }
        partial, whole = _partial(path), False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)  # it may be linked to an earlier attempt's
            with partial.open("wb") as file:
                (sys.modules["torch"].save if "torch" in sys.modules else pickle.dump)(state, file)
                file.flush()
                os.fsync(file.fileno())
            whole = True
        finally:
            lacking = self._ranks.most(not whole)[0] if self._ranks else not whole
            if lacking and partial.exists():
                partial.unlink()
        if lacking:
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

    def _tell(self, **news: Any) -> None:
        self._told |= news
        if self._folder and self._speaks:
            try:
                (draft := self._folder / f"{OFFER}.new").write_text(json.dumps(self._told))
                draft.replace(self._folder / OFFER)
            except OSError:  # a full disk or a deleted lab must not end the training
                return


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _file(path: str | os.PathLike[str] | None, folder: str | None, rank: int) -> Path | None:
    if path is not None:
        given = Path(path).expanduser().resolve()
        return given if rank == 0 else given.with_name(f"{given.name}.{rank}")
    # By script and arguments, since one job may run several. Its folder may differ between machines.
    words = [word.replace(str(Path.cwd()), ".") for word in sys.argv]
    name = hashlib.sha256(json.dumps([*words, rank]).encode()).hexdigest()[:16]
    return Path(folder, CHECKPOINTS, name) if folder else None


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
