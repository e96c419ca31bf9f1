"""The panel that says which setting is best, and when the run will end."""

from collections.abc import Hashable
from typing import Any

import ipywidgets
from markupsafe import Markup

from tensorshare.api.lab import Lab
from tensorshare.api.run import Run
from tensorshare.widgets import markup
from tensorshare.widgets.closing import close_all
from tensorshare.widgets.job_table import progress_of
from tensorshare.widgets.panel import Panel, labelled, row, set_choice, set_visible
from tensorshare.widgets.results_view import ResultsView
from tensorshare.widgets.run_picker import NO_RUNS, RunPicker, outcome_of, title_of

EVERY_S, HIDDEN_EVERY_S = 1.0, 4.0


class ResultsPanel(Panel):
    """A live view of a run's results, with the best setting first. A click on a row shows its job.

    Args:
        source: A run, or a lab. Given a lab, the panel follows its latest run, and can open or compare the
            earlier ones.

    Example:
        >>> ts.widgets.ResultsPanel(ts.Lab())
    """

    # A busy kernel does not hear of a click on a tab, so a run is followed even while its tab is hidden.
    _live = _works_hidden = True

    def __init__(self, source: Run | Lab | RunPicker) -> None:
        self._picker = RunPicker.of(source, "ResultsPanel")
        super().__init__(self._picker.subject)
        self._compared: tuple[int, ...] = ()
        self._other, self._chips = ipywidgets.Dropdown(**labelled("Compare with")), row()
        self._other.layout.max_width = "320px"
        self._progress, self._view = ipywidgets.HTML(), ResultsView(self)
        self._told: Hashable = None  # This is the outcome that the progress describes.
        set_visible(self._other, False)
        self._picker.observe(self._on_change, "value")
        self._other.observe(self._on_other, "value")
        self._lay_out([row(self._picker, self._other, self._chips), self._progress], [self._view])

    def _runs(self) -> list[Run]:
        self._picker.look_again()
        runs, first = self._picker.runs, self._picker.run
        return [runs[n] for n in dict.fromkeys([first.id, *self._compared]) if n in runs] if first else []

    def _on_other(self, change: Any) -> None:
        if change.new:
            self._compare((*self._compared, change.new))

    def _compare(self, numbers: tuple[int, ...]) -> None:
        self._compared = numbers
        self._on_change()

    def _outcome(self) -> Hashable:
        return outcome_of(self._runs())

    def _refresh(self) -> float | None:
        runs = self._runs()
        self._offer_others(runs)
        if not runs:
            self._progress.value = markup.words(NO_RUNS)
            set_visible(self._view, False)
            return EVERY_S
        outcome = outcome_of(runs)
        self._view.show(runs, outcome)
        if outcome is None or outcome != self._told:
            reports = [(title_of(run), run.status()) for run in runs]
            self._progress.value = Markup().join(progress_of(t, r, r.to_frame()) for t, r in reports)
            self._told = outcome
        return None if outcome and not self._picker.lab else EVERY_S if self._shown else HIDDEN_EVERY_S

    def _offer_others(self, runs: list[Run]) -> None:
        """Offer the runs that are not on show, and give each compared one a button that removes it."""
        shown = [run.id for run in runs]
        others = [option for option in self._picker.options if option[1] not in shown]
        set_choice(self._other, [("another run…", 0), *others], 0)
        set_visible(self._other, others)
        if [chip.description for chip in self._chips.children] != [title_of(run) for run in runs[1:]]:
            old, self._chips.children = self._chips.children, list(map(self._chip, runs[1:]))
            close_all(old)

    def _chip(self, run: Run) -> ipywidgets.Button:
        def remove() -> None:
            self._compare(tuple(number for number in self._compared if number != run.id))

        return self._button(title_of(run), remove, icon="times", tooltip="Stop comparing with this run")
