"""The dashboard, which shows six panels as tabs that work on one batch of jobs."""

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
from tensorshare.widgets.running import RunPanel
from tensorshare.widgets.simulator import SimulatorPanel


class Dashboard(Panel):
    """Tabs that lead, by clicking, from a list of commands to a running batch that is held to its limits.

    Args:
        jobs: The jobs to start with. By default there are none, unless the dashboard replaces an
            earlier one, whose jobs it then keeps.

    Example:
        >>> ts.widgets.Dashboard(ts.Lab(), ts.workloads.examples())
    """

    def __init__(self, lab: Lab, jobs: Job | Iterable[Job] | None = None) -> None:
        self._lab, batch = checked(lab), Batch.of(() if jobs is None else jobs)
        super().__init__(lab.path)
        self._batch = batch
        self._panels: dict[str, Panel] = {
            "Devices": self._part(lambda: DevicesPanel(lab)),
            "1 Jobs": self._part(lambda: JobsPanel(lab, batch)),
            "2 Heatmap": self._part(lambda: HeatmapPanel(lab, batch)),
            "3 Plan": (plan := self._part(lambda: PlanPanel(lab, batch))),
            "4 Run": self._part(lambda: RunPanel(lab)),
            "Simulator": self._part(lambda: SimulatorPanel(lab)),
        }
        self._plan = plan
        # Running the cell again loses nothing that was pasted, and does not start it a second time.
        for old in (old for old in self._replaced if isinstance(old, Dashboard)):
            if jobs is None:
                batch.jobs, batch.pin, batch.forbid = old._batch.jobs, old._batch.pin, old._batch.forbid
            if old._lab.path == lab.path:
                plan.run, plan._started = old._plan.run, old._plan._started
        self._tabs = ipywidgets.Tab(list(self._panels.values()), titles=list(self._panels))
        self._tabs.observe(self._on_tab, "selected_index")
        plan.observe(lambda _: self._open("4 Run"), "run")
        self._open("4 Run" if any(not run.finished for run in lab.runs()) else "1 Jobs")
        self._lay_out([self._tabs])

    @property
    def jobs(self) -> list[Job]:
        """The jobs as they now stand in the Jobs panel.

        Example:
            >>> dashboard = ts.widgets.Dashboard(ts.Lab(), ts.workloads.examples())
            >>> [job.name for job in dashboard.jobs]
        """
        return list(self._batch.jobs)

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
        return self._plan.start()

    def _open(self, title: str) -> None:
        self._tabs.selected_index = list(self._panels).index(title)

    def _on_tab(self, _: object) -> None:
        for at, panel in enumerate(self._panels.values()):
            panel._set_shown(at == self._tabs.selected_index)
