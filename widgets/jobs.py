"""The panel that turns pasted commands into jobs, and profiles them."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import replace

import ipywidgets
from markupsafe import Markup

from tensorshare import workloads
from tensorshare.api.commands import check_addition, read_jobs, unused
from tensorshare.api.lab import Lab
from tensorshare.core.arguments import check_limit
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job
from tensorshare.widgets import markup
from tensorshare.widgets.activity import Activity
from tensorshare.widgets.batch import Batch
from tensorshare.widgets.job_list import JobList
from tensorshare.widgets.lab_charts import profile_comparison, utilisation_traces
from tensorshare.widgets.panel import Panel, checked, labelled, row, set_visible
from tensorshare.widgets.view import Charts

_PLACEHOLDER = """One command on each line, such as
python train.py --lr 0.01
python train.py --lr 0.1  # name=fast steps=5000"""
_EMPTY = "Paste your commands above and press Add jobs. To try it out first, press Add examples."
_ABOUT = (
    "A limit of 1.3 lets a job take 30% longer than it does alone. Giving its steps allows more "
    "pairs, and a forecast."
)
_DEVICE_IGNORED = "CUDA_VISIBLE_DEVICES in a command is ignored: the lab chooses each job's device."


class JobsPanel(Panel):
    """A panel in which to paste commands, set their limits, profile them and compare the profiles.

    Example:
        >>> ts.widgets.JobsPanel(ts.Lab(), ts.workloads.examples())
    """

    def __init__(self, lab: Lab, jobs: Job | Iterable[Job] | Batch = ()) -> None:
        self._lab, self._batch = checked(lab), Batch.of(jobs)
        super().__init__(lab.path)
        self._text = ipywidgets.Textarea(placeholder=_PLACEHOLDER, rows=4, layout={"width": "98%"})
        self._limit = ipywidgets.FloatText(1.3, step=0.05, **labelled("with a limit of", "170px"))
        self._profile = self._button("Profile", self._run_profiles, button_style="primary", icon="play")
        self._again = ipywidgets.Checkbox(indent=False, **labelled("again, if already profiled"))
        self._probes = ipywidgets.Checkbox(indent=False, **labelled("with probes: slower, and more exact"))
        self._activity, self._status, self._charts = Activity(), ipywidgets.HTML(), Charts()
        self._list = JobList(self._batch, self._acting)
        self._actions = row(
            self._profile, self._again, self._probes, self._button("Remove all", self._batch.clear)
        )
        adding = row(
            self._button("Add jobs", self._add_pasted, button_style="primary", icon="plus"),
            self._limit,
            self._button("Add examples", lambda: self._add(workloads.examples(self._checked_limit()))),
        )
        self._batch.observe(self._request, ["jobs", "learned"])
        self._lay_out(
            [self._text, adding, self._list, self._actions, self._activity], [self._status, self._charts]
        )

    @property
    def jobs(self) -> list[Job]:
        """The jobs as they now stand in the panel, with the user's edits.

        Example:
            >>> panel = ts.widgets.JobsPanel(ts.Lab(), ts.workloads.examples())
            >>> [job.max_slowdown for job in panel.jobs]
        """
        return list(self._batch.jobs)

    def _checked_limit(self) -> float:
        check_limit(self._limit.value, name="The limit")
        return float(self._limit.value)

    def _add_pasted(self) -> None:
        jobs = read_jobs(io.StringIO(self._text.value), max_slowdown=self._checked_limit())
        if not jobs:
            raise InputError("There is no command in the box. Paste one on each line.")
        if self._batch.jobs:
            check_addition(jobs)
        self._add(jobs)
        self._text.value = ""

    def _add(self, jobs: Sequence[Job]) -> None:
        taken = {job.name for job in self._batch.jobs}
        names = {job.name: unused(job.name, taken) for job in jobs}
        self._batch.jobs += tuple(
            replace(job, name=names[job.name], after=tuple(names.get(name, name) for name in job.after))
            for job in jobs
        )

    def _run_profiles(self) -> None:
        try:
            with self._activity.running(
                self._profile, "Cancelled. The finished profiles are kept."
            ) as progress:
                options = {"refresh": self._again.value, "probes": self._probes.value}
                self._lab.profile(self._batch.jobs, progress=progress, **options)
        finally:
            self._batch.note_measurements()

    def _refresh(self) -> None:
        jobs = self._batch.jobs
        set_visible(self._actions, jobs)
        profiles = self._lab.profiles(jobs)
        frame = profiles.to_frame()
        lacking = len(jobs) - frame.name.nunique()
        lines = [_ABOUT if jobs else _EMPTY]
        if any("CUDA_VISIBLE_DEVICES=" in job.cmd for job in jobs):
            lines.append(_DEVICE_IGNORED)
        if lacking:
            lines.append(f"{lacking:,} of {len(jobs):,} not profiled. Profile runs each for a few seconds.")
        elif jobs:
            lines.append("All are profiled. The heatmap shows which of them could share.")
        for note, same in frame[frame.note != ""].groupby("note"):
            lines.append(f"{', '.join(same.name) if len(same) <= 6 else f'{len(same):,} jobs'}: {note}.")
        self._status.value = Markup().join(map(markup.words, lines))
        self._charts.draw(
            *([profile_comparison(profiles), utilisation_traces(profiles)] if len(frame) else [])
        )
        if jobs and not lacking:
            self._batch.profiled = self._batch.learned
