"""The choice of a run, which the Results and Progress tabs of a dashboard share."""

import re
import threading
import time
from collections.abc import Hashable, Sequence

import ipywidgets

from tensorshare.api.lab import Lab
from tensorshare.api.run import Run
from tensorshare.core.errors import InputError
from tensorshare.widgets.panel import labelled, set_choice, set_visible

NO_RUNS = "Nothing has run in this lab yet. Type a command under Jobs, and press Run."


class RunPicker(ipywidgets.Dropdown):
    """A dropdown of a lab's runs, which moves on to each new one. Given a run, it has only that.

    Attributes:
        lab: The lab, or None if a run was given.
        runs: The runs that are offered, by their numbers.
        subject: What a panel with this picker is about.
    """

    def __init__(self, source: Run | Lab) -> None:
        super().__init__(**labelled("Run"))
        self.layout.max_width = "300px"
        self.lab = source if isinstance(source, Lab) else None
        self.subject: Hashable = source.path if isinstance(source, Lab) else source
        self.runs: dict[int, Run] = {}
        self._listing, self._labels = threading.RLock(), dict[int, str]()
        self._offer([source] if isinstance(source, Run) else [])

    @classmethod
    def of(cls, source: object, panel: str) -> "RunPicker":
        """Return a picker for the argument of the panel of this name, or that itself if it is a picker."""
        if not isinstance(source, Run | Lab | RunPicker):
            raise InputError(f"{panel} takes a run or a lab, not {type(source).__name__}.")
        return source if isinstance(source, RunPicker) else cls(source)

    @property
    def run(self) -> Run | None:
        """The chosen run, or None if there is none."""
        with self._listing:
            return self.runs.get(self.value)

    def look_again(self) -> None:
        """List the lab's runs, and choose the latest if that is new."""
        with self._listing:
            if self.lab and list(self.runs) != self.lab._store.run_ids():
                self._offer(self.lab.runs())

    def choose(self, run: Run) -> None:
        """Choose this run of the lab."""
        self.look_again()
        self.value = run.id

    def _offer(self, runs: Sequence[Run]) -> None:
        newest = max((run.id for run in runs), default=None)
        kept = self.value if newest in self.runs and self.value in {run.id for run in runs} else newest
        self.runs = {run.id: self.runs.get(run.id, run) for run in runs}
        self._labels = {run.id: self._labels.get(run.id) or _label(run) for run in runs}
        set_choice(self, [(label, number) for number, label in reversed(self._labels.items())], kept)
        set_visible(self, len(runs) > 1)


def outcome_of(runs: Sequence[Run]) -> Hashable:
    """Return None while any of these runs is going, and then a value that lasts until a job is queued."""
    if not runs or not all(run.finished for run in runs):
        return None
    return tuple(run.id for run in runs), runs[0]._store.next_ids()


def title_of(run: Run) -> str:
    """Return "Run" with a run's name, or else its number."""
    return f"Run {run.name or run.id}"


def file_stem(runs: Sequence[Run]) -> str:
    """Return the start of the names of the files that are exported from these runs."""
    return re.sub(r"[^\w.-]+", "-", "-".join(["tensorshare-run", *(str(r.name or r.id) for r in runs)]))[:60]


def _label(run: Run) -> str:
    about = run._store.run(run.id)
    return f"{about.name or run.id}, {time.strftime('%d %b %H:%M', time.localtime(about.submitted_at))}"
