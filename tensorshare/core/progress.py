"""Progress reports for calls that block, as a bar or through the user's own function."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from tensorshare.core.errors import InputError

QUIET_S = 2.0  # A bar appears only after this long.

# A progress function is told how much is done, out of how much, and what is going on.
OnProgress = Callable[[int, int | None, str], object]
Progress = bool | OnProgress


@contextmanager
def reporting(progress: Progress) -> Iterator[OnProgress]:
    """Yield the function to which a call reports its progress, given the user's `progress` argument.

    True shows a bar, and False shows nothing. A user's function is called in place of the bar, and cancels
    the work by raising.
    """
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
    """A tqdm bar that is made anew for each total, since in a notebook a bar keeps its first length."""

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
            # Otherwise a bar that is short of its total stays in the notebook, in red.
            self._bar.total = None
            self._bar.close()
