"""Progress reports for calls that block, as a bar or through the user's own function."""

import sys
import uuid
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
    """A tqdm bar that is made anew for each total, so that each stage has its own rate and time left."""

    def __init__(self) -> None:
        self._bar: Any = None
        shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
        self._options: dict[str, Any] = {}
        if hasattr(shell, "kernel"):
            layout = "{l_bar}{bar:30}{r_bar}"
            self._options = {"file": _Output(), "bar_format": layout, "mininterval": 0.25, "position": 0}

    def draw(self, done: int, total: int | None, doing: str) -> None:
        if self._bar is None or self._bar.total != total:
            from tqdm import tqdm

            self.close()
            self._bar = tqdm(
                total=total, delay=QUIET_S, leave=False, unit="", miniters=0, disable=None, **self._options
            )
        self._bar.desc = doing
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Output:
    """A file for tqdm that shows only its latest line, as one output of a notebook's cell.

    tqdm's own bar for notebooks is a widget. Even once it is closed, a saved notebook keeps its first line,
    and shows "Loading widget..." in its place.
    """

    encoding = "utf-8"

    def __init__(self) -> None:
        self._id, self._line, self._is_displayed = uuid.uuid4().hex, "", False

    def write(self, text: str) -> None:
        from IPython.display import display

        if text and (line := text.strip()) != self._line:
            display({"text/plain": line}, raw=True, display_id=self._id, update=self._is_displayed)  # type: ignore[no-untyped-call]
            self._line, self._is_displayed = line, True

    def flush(self) -> None:
        """Do nothing, since `write` keeps nothing back."""
