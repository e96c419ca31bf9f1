"""Decides which source of steps counts.

The scheduler times a job by its steps, so they must have one unit. Hence a source counts only while no
stronger one has been seen or is to be expected. If a stronger one comes all the same, it takes over and its
steps add up, as those of a new optimizer do. Only a `GUESS` may have been no training at all, so the job's
measurements are then given up.
"""

from __future__ import annotations

import os

from . import _tensorshare_remarks as remarks
from . import _tensorshare_script as script
from ._tensorshare_files import this_job

# These are the sources, from the weakest. A guess is a progress bar in which no training has been seen.
GUESS, BAR, BACKWARD, KERAS, OPTIMIZER, EXPLICIT = range(6)
WRONG_GUESS = "a progress bar was taken for its training, and was not"

_job = this_job()


class Precedence:
    """The sources that this process has met. A forked child keeps its parent's.

    Attributes:
        strongest: The strongest source that has been seen, or is expected.
    """

    def __init__(self) -> None:
        self.strongest = GUESS
        self._counting: int | None = None
        self._script_read = False

    def expect(self, source: int) -> None:
        """Take note that a source is about to be used, so that no weaker one counts from now on."""
        self.strongest = max(self.strongest, source)

    def allows(self, source: int) -> bool:
        """Tell whether a source may count. None below an optimizer may if the script mentions `ts.step`."""
        if self.strongest <= source < OPTIMIZER and not self._script_read:
            self._script_read = True
            if script.marks_steps():
                self.expect(OPTIMIZER)
        return source >= self.strongest

    def counts(self, source: int) -> bool:
        """Take note that a source has shown a step, and tell whether that step counts."""
        if source != self._counting and self.allows(source):
            self._counting = self.strongest = source
            if source == GUESS:
                with remarks.ignoring(OSError):
                    open(_job.guessed, "w").close()
            elif os.path.exists(_job.guessed):  # Any process of the job may have guessed.
                remarks.remark(remarks.UNCOUNTABLE, WRONG_GUESS)
        return source == self.strongest


sources = Precedence()
