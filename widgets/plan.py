"""From predictions to a finished run in one panel."""

import threading
import time
from collections.abc import Callable, Iterable

import altair as alt
import ipywidgets

from tensorshare.core.job import Job, as_batch
from tensorshare.lab import Lab
from tensorshare.results.table import note_html
from tensorshare.run import Run
from tensorshare.widgets.charts import heatmap, predicted_vs_actual

_REFRESH_S = 0.5


class _OfflineChart(alt.JupyterChart):
    """Its own class, so that going offline changes nothing for the user's other charts."""


class PlanPanel(ipywidgets.VBox):
    """The heatmap, the pairs with their reasons, a Run button, and then predicted against actual slowdown.

    Attributes:
        run: The latest run that the panel started, or None.
    """

    def __init__(self, lab: Lab, jobs: Job | Iterable[Job]) -> None:
        self.run: Run | None = None
        self._lab, self._jobs = lab, as_batch(jobs)
        self._starting = threading.Lock()
        self._follower: threading.Thread | None = None
        self._closed = False
        _OfflineChart.enable_offline()

        pairs = lab.select_pairs(self._jobs)
        self._heatmap = _OfflineChart(heatmap(lab.predict(self._jobs), pairs))
        self._pairs = ipywidgets.HTML(pairs._repr_html_())
        self._run_button = ipywidgets.Button(description="Run", button_style="primary", icon="play")
        self._cancel_button = ipywidgets.Button(description="Cancel", icon="stop", disabled=True)
        self._error, self._status, self._outcome = ipywidgets.HTML(), ipywidgets.HTML(), ipywidgets.VBox()
        self._run_button.on_click(lambda _: self._in_background(self.start))
        self._cancel_button.on_click(lambda _: self._in_background(self._cancel))
        buttons = ipywidgets.HBox([self._run_button, self._cancel_button])
        super().__init__([self._heatmap, self._pairs, buttons, self._error, self._status, self._outcome])

    def start(self) -> Run:
        """What the Run button does. While the panel's run is going, this returns that run."""
        with self._starting:
            if self.run is None or self.run.finished:
                if self._follower:
                    self._follower.join()
                self._error.value = ""
                self.run = run = self._lab.run(self._jobs)
                self._set_running(True)
                self._follower = self._in_background(lambda: self._follow(run))
            return self.run

    def close(self) -> None:
        """Stop updating. The jobs go on."""
        self._closed = True
        super().close()

    def __repr__(self) -> str:
        return "PlanPanel: run this cell in Jupyter to see the heatmap, the pairs and the Run button."

    def _cancel(self) -> None:
        if self.run:
            self.run.cancel()

    def _set_running(self, running: bool) -> None:
        self._run_button.disabled, self._cancel_button.disabled = running, not running

    def _follow(self, run: Run) -> None:
        try:
            while not run.finished:
                if self._closed:
                    return
                self._status.value = run.status()._repr_html_()
                time.sleep(_REFRESH_S)
            report, pairs = run.status(), self._lab.select_pairs(self._jobs)
            self._status.value = report._repr_html_()
            if self._outcome.children:  # each instance sends its own copy of Vega, so reuse it
                self._outcome.children[0].chart = predicted_vs_actual(report)
            else:
                self._outcome.children = [_OfflineChart(predicted_vs_actual(report))]
            # What the run measured now overrides the predictions.
            self._heatmap.chart = heatmap(self._lab.predict(self._jobs), pairs)
            self._pairs.value = pairs._repr_html_()
        finally:
            self._set_running(False)

    def _in_background(self, action: Callable[[], object]) -> threading.Thread:
        def show_errors() -> None:
            try:
                action()
            except Exception as error:  # a thread's traceback would land in some other cell
                self._error.value = note_html(f"{type(error).__name__}: {error}")

        thread = threading.Thread(target=show_errors, daemon=True)
        thread.start()
        return thread
