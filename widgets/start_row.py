"""The Run button, with the run's name and what pressing it will do."""

from collections.abc import Callable

import ipywidgets
import traitlets
from markupsafe import Markup

from tensorshare.api import starting
from tensorshare.api.lab import Lab
from tensorshare.api.run import Run
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job
from tensorshare.widgets import markup
from tensorshare.widgets.activity import Activity
from tensorshare.widgets.batch import NO_JOBS, Batch
from tensorshare.widgets.panel import Panel, labelled, row, set_obstacle

_WATCH_EVERY_S = 2.0
_MOST_PROBLEMS = 3


class StartRow(ipywidgets.VBox):
    """The controls that start a batch. Their panel calls `refresh` whenever it refreshes itself.

    Args:
        start: What the button calls, which in turn calls this row's `start`.
        beside: Further controls for the same row.
    """

    def __init__(
        self, host: Panel, lab: Lab, batch: Batch, start: Callable[[], Run], *beside: ipywidgets.Widget
    ) -> None:
        self._host, self._lab, self._batch = host, lab, batch
        self._button = host._button("Run", start, button_style="primary", icon="play")
        self._button.layout.width = "84px"
        name = ipywidgets.Text(placeholder="optional", **labelled("Run name", "210px"))
        self._words = ipywidgets.HTML()
        traitlets.link((batch, "name"), (name, "value"))
        batch.observe(host._on_change, "name")
        super().__init__([row(self._button, name, *beside), self._words])

    def _checked(self) -> list[Job]:
        """Return the jobs to start, or raise `InputError` with the reason why there are none."""
        batch = self._batch
        if batch.mistake or not batch.jobs:
            raise InputError(batch.mistake or NO_JOBS)
        if batch.search and batch.listed:
            raise InputError("A search is a run of its own. Press Remove all to empty the list first.")
        if not (jobs := startable(self._lab, batch)):
            first, *_ = starting.problems_of(self._lab, batch.jobs).values()
            raise InputError(f"No job can start: {first}")
        return jobs

    def start(self) -> Run:
        """Start the jobs that no run has yet, and return the run that has them."""
        batch = self._batch
        with batch.starting:
            jobs = self._checked()
            set_obstacle(self._button, "The jobs are being queued.")
            try:
                run = starting.start(
                    self._lab, jobs, batch.name.strip(), batch.search, batch.pin, batch.forbid
                )
            finally:
                self._host._request()
            batch.run = None  # The observers are thus told even of a run that has only grown.
            batch.run = run
            return run

    def refresh(self) -> float | None:
        """Say what Run would do, or why it is disabled. Return the seconds after which that may change."""
        batch, intent, parts = self._batch, None, []
        try:
            jobs = self._checked()
            intent = starting.intent_of(self._lab, jobs, batch.name.strip(), batch.search)
            words = intent.words
            if len(jobs) < len(batch.jobs):
                parts = [_left_out(starting.problems_of(self._lab, batch.jobs))]
        except InputError as error:
            words = str(error)
        set_obstacle(self._button, "" if intent and intent.queued else words)
        is_empty = not (batch.jobs or batch.mistake)  # The panel itself then says what to do.
        self._words.value = Markup().join([*parts, markup.words(words) if words and not is_empty else ""])
        return _WATCH_EVERY_S if intent and intent.words and self._lab._store.open_count() else None


def startable(lab: Lab, batch: Batch) -> list[Job]:
    """Return a batch's jobs, less those that could never start."""
    problems = starting.problems_of(lab, jobs := batch.jobs)
    return [job for job in jobs if job.name not in problems]


def profile_batch(lab: Lab, batch: Batch, activity: Activity, button: ipywidgets.Button, **how: bool) -> None:
    """Profile the jobs that can start, with a bar. `how` has further arguments of `Lab.profile`."""
    try:
        with activity.running(button, "Cancelled. The finished profiles are kept.") as progress:
            lab.profile(startable(lab, batch), progress=progress, **how)
    finally:
        batch.note_measurements()


def _left_out(problems: dict[str, str]) -> Markup:
    lines = [f"{name}: {why}" for name, why in list(problems.items())[:_MOST_PROBLEMS]]
    opening = f"Run will leave out {markup.counted(len(problems))} that cannot start. The others can run."
    return markup.warning("\n".join([opening, *lines]))
