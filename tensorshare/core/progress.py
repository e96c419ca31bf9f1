"""How a call that blocks says how far it has come."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from tensorshare.core.errors import InputError

QUIET_S = 2.0  # before a bar appears

OnProgress = Callable[[int, int | None, str], object]  # done, out of how many, and what is going on
Progress = bool | OnProgress


@contextmanager
def reporting(progress: Progress) -> Iterator[OnProgress]:
    """True shows a bar. A function is called instead, and cancels the work by raising."""
    if callable(progress):
        yield progress
    elif not isinstance(progress, bool):
        raise InputError(
            f"progress must be True, False or a function of (done, total, doing), not {progress!r}."
        )
    elif progress:
        with closing(_Bar()) as bar:
            yield bar.draw
    else:
        yield lambda done, total, doing: None


class _Bar:
    """In a notebook, tqdm's bar keeps the length that it was made with, so each total gets a new one."""

    def __init__(self) -> None:
        self._bar: Any = None

    def draw(self, done: int, total: int | None, doing: str) -> None:
        if self._bar is None or self._bar.total != total:
            from tqdm.auto import tqdm

            self.close()
            self._bar = tqdm(total=total, delay=QUIET_S, leave=False, unit="", miniters=0, disable=None)
        self._bar.desc = doing
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.total = None  # or one that is short of its total stays in the notebook, in red
            self._bar.close()
