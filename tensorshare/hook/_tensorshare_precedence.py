"""Decides which source of steps counts. Standard library only.

The scheduler times a job by its steps, so they must have one unit. Hence a source counts only while no
stronger one has been seen or is to be expected. If a stronger one comes all the same, it takes over and its
steps add up, as those of a new optimizer do. Only a `GUESS` may have been no training at all, so the job's
measurements are then given up.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_remarks as remarks
    from . import _tensorshare_script as script
else:
    import _tensorshare_remarks as remarks
    import _tensorshare_script as script
if TYPE_CHECKING:
    from collections.abc import Callable

# These are the sources, from the weakest. A guess is a progress bar in which no training has been seen.
GUESS, BAR, BACKWARD, KERAS, OPTIMIZER, EXPLICIT = range(6)
GUESSED = "guessed"  # This file is made in the job's folder when any of its processes counts a guess.
WRONG_GUESS = "a progress bar was taken for its training, and was not"


class Precedence:
    """The sources that this process has met. A forked child keeps its parent's.

    Attributes:
        strongest: The strongest source that has been seen, or is expected.
        add_steps: The hook's function that adds steps. It takes the arguments of `count`.
    """

    def __init__(self) -> None:
        self.strongest = GUESS
        self.add_steps: Callable[[int, int, float], None] = lambda source, steps, span_s: None
        self._counting: int | None = None
        self._script_read = False
        self._guessed = os.path.join(os.environ.get(remarks.FOLDER_VARIABLE, ""), GUESSED)

    def expect(self, source: int) -> None:
        """Take note that a source is about to be used, so that no weaker one counts from now on."""
        self.strongest = max(self.strongest, source)

    def allows(self, source: int) -> bool:
        """Tell whether a source that is weaker than an optimizer may count."""
        if source >= self.strongest and not self._script_read:
            self._script_read = True
            if script.marks_steps():
                self.expect(EXPLICIT)
        return source >= self.strongest

    def count(self, source: int, steps: int = 1, span_s: float = 0.0) -> None:
        """Count steps if their source may. `span_s` is the time from the first of them to the last."""
        if self.allows(source):
            self.on_step(source)
            self.add_steps(source, steps, span_s)

    def on_step(self, source: int) -> None:
        """Take note that a source has shown a step."""
        if source == self._counting or source < self.strongest:
            return
        self._counting = self.strongest = source
        if source != GUESS:
            if os.path.exists(self._guessed):
                remarks.remark(remarks.UNCOUNTABLE, WRONG_GUESS)
            return
        try:
            open(self._guessed, "w").close()
        except OSError:
            pass  # A full disk or a deleted lab is no fault of the hook.


sources = Precedence()
