"""How a call that blocks says how far it has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
        from tqdm.auto import tqdm

        with tqdm(delay=QUIET_S, leave=False, unit="", miniters=0, disable=None) as bar:

            def draw(done: int, total: int | None, doing: str) -> None:
                bar.total, bar.desc = total, doing
                bar.update(done - bar.n)

            yield draw
    else:
        yield lambda done, total, doing: None
