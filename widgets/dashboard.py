"""The dashboard, which shows the panels as tabs that work on one batch of jobs."""

from collections.abc import Iterable

import ipywidgets

from tensorshare.api.lab import Lab
from tensorshare.api.run import Run
from tensorshare.core.job import Job
from tensorshare.widgets.batch import Batch
from tensorshare.widgets.devices import DevicesPanel
from tensorshare.widgets.jobs import JobsPanel
from tensorshare.widgets.pairs import HeatmapPanel
from tensorshare.widgets.panel import Panel, checked
from tensorshare.widgets.plan import PlanPanel
from tensorshare.widgets.results import ResultsPanel
from tensorshare.widgets.run_picker import RunPicker
from tensorshare.widgets.running import RunPanel
from tensorshare.widgets.simulator import SimulatorPanel


class Dashboard(Panel):
    """Tabs that lead, by clicking, from a command to its best setting.

    It opens on the results if a run is going, or if the lab has run something and there are no new jobs.

    Args:
        jobs: The jobs to start with. By default there are none, unless the dashboard replaces an
            earlier one, whose jobs it then keeps.

    Example:
        >>> ts.widgets.Dashboard(ts.Lab(), ts.workloads.examples())
    """

    def __init__(self, lab: Lab, jobs: Job | Iterable[Job] | None = None) -> None:
        self._lab, batch = checked(lab), Batch.of(() if jobs is None else jobs)
        super().__init__(lab.path)
        self._batch, self._picker = batch, RunPicker(lab)
        self._jobs = self._part(lambda: JobsPanel(lab, batch))
        self._plan = self._part(lambda: PlanPanel(lab, batch))
        self._panels: dict[str, Panel] = {
            "Jobs": self._jobs,
            "Results": self._part(lambda: ResultsPanel(self._picker)),
            "Progress": self._part(lambda: RunPanel(self._picker)),
            "Plan": self._plan,
            "Heatmap": self._part(lambda: HeatmapPanel(lab, batch)),
            "Devices": self._part(lambda: DevicesPanel(lab)),
            "Simulator": self._part(lambda: SimulatorPanel(lab)),
        }
        # Running the cell again loses nothing that was typed.
        for old in (old for old in self._replaced if isinstance(old, Dashboard)):
            if jobs is None:
                batch.listed, batch.name = old._batch.listed, old._batch.name
                self._jobs._form.fill(old._jobs._form.read())
                self._jobs._read_form()
                batch.pin, batch.forbid = old._batch.pin, old._batch.forbid
            if old._lab.path == lab.path:
                batch.run = old._batch.run
        batch.observe(self._on_run, "run")
        runs = lab.runs()
        is_for_results = runs and (not batch.jobs or any(not run.finished for run in runs))
        self._tabs = ipywidgets.Tab(list(self._panels.values()), titles=list(self._panels))
        self._open("Results" if is_for_results else "Jobs")
        self._tabs.observe(self._on_tab, "selected_index")
        self._on_tab(None)
        self._lay_out([self._tabs])

    @property
    def jobs(self) -> list[Job]:
        """The jobs as they now stand in the Jobs panel.

        Example:
            >>> dashboard = ts.widgets.Dashboard(ts.Lab(), ts.workloads.examples())
            >>> [job.name for job in dashboard.jobs]
        """
        return self._jobs.jobs

    @property
    def run(self) -> Run | None:
        """The latest run that the dashboard started, or None."""
        return self._plan.run

    def start(self) -> Run:
        """Start the jobs as the Run button does, and return their run. See `PlanPanel.start`.

        Example:
            >>> dashboard = ts.widgets.Dashboard(ts.Lab(), ts.workloads.examples())
            >>> report = dashboard.start().wait()
        """
        return self._jobs._run()

    def _open(self, title: str) -> None:
        self._tabs.selected_index = list(self._panels).index(title)

    def _on_run(self, _: object) -> None:
        if run := self._batch.run:
            self._picker.choose(run)
            self._open("Results")

    def _on_tab(self, _: object) -> None:
        self._jobs._read_form()
        for at, panel in enumerate(self._panels.values()):
            panel._set_shown(at == self._tabs.selected_index)
