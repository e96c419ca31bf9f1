"""The panel that turns typed commands and values into jobs, and runs or profiles them."""

import threading
from collections.abc import Iterable

import ipywidgets
import traitlets
from markupsafe import Markup

from tensorshare import workloads
from tensorshare.api.commands import check_addition
from tensorshare.api.drafts import Draft
from tensorshare.api.lab import Lab
from tensorshare.api.run import Run
from tensorshare.core.arguments import check_limit
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job
from tensorshare.widgets import markup
from tensorshare.widgets.activity import Activity
from tensorshare.widgets.batch import Batch
from tensorshare.widgets.job_list import JobList
from tensorshare.widgets.lab_charts import profile_comparison, utilisation_traces
from tensorshare.widgets.panel import Panel, checked, labelled, row, set_visible
from tensorshare.widgets.results import ResultsPanel
from tensorshare.widgets.start_row import StartRow, profile_batch, startable
from tensorshare.widgets.sweep_form import SweepForm, preview_of
from tensorshare.widgets.view import Charts

_EMPTY = "Type a command above, and press Run. To try it out first, press Add examples."
_DEVICE_IGNORED = "CUDA_VISIBLE_DEVICES in a command is ignored: the lab chooses each job's device."
_ADD = "Move the typed jobs into a list, to edit them one by one or to type more."


class JobsPanel(Panel):
    """A panel in which to type commands, a grid or a search space, and to run or profile the jobs.

    Example:
        >>> ts.widgets.JobsPanel(ts.Lab(), ts.workloads.examples())
    """

    def __init__(self, lab: Lab, jobs: Job | Iterable[Job] | Batch = ()) -> None:
        self._lab, self._batch = checked(lab), (batch := Batch.of(jobs))
        super().__init__(lab.path)
        self._form, self._reading = SweepForm(self._on_change), threading.RLock()
        self._draft: Draft | None = None
        self._charted: tuple[object, ...] = ()
        self._text, limit = self._form.fields["commands"], self._form.fields["limit"]
        traitlets.link((batch, "limit"), (limit, "value"))
        self._add = self._button("Add jobs", self._add_pasted, icon="plus", tooltip=_ADD)
        self._examples = self._button("Add examples", self._add_examples)
        self._clear = self._button("Remove all", lambda: batch.set_trait("listed", ()), icon="trash")
        self._start = StartRow(self, lab, batch, self._run, limit, self._add, self._examples, self._clear)
        self._profile = self._button("Profile", self._run_profiles, icon="tachometer")
        self._again = ipywidgets.Checkbox(indent=False, **labelled("again, if already profiled"))
        self._probes = ipywidgets.Checkbox(indent=False, **labelled("with probes: slower, and more exact"))
        self._activity, self._charts = Activity(), Charts()
        self._preview, self._status = ipywidgets.HTML(), ipywidgets.HTML()
        self._list = JobList(batch, self._acting)
        self._profiling = row(self._profile, self._again, self._probes)
        for widget in (self._add, self._clear, self._profiling):
            set_visible(widget, False)
        batch.observe(self._on_change, "jobs")
        batch.observe(self._activity.forget, "jobs")
        batch.observe(self._request, "learned")
        self._is_alone = self._shown  # In a dashboard, the results have a tab of their own.
        self._lay_out(
            [self._form, self._start],
            [self._preview, self._list, self._status, self._profiling, self._activity, self._charts],
        )

    @property
    def jobs(self) -> list[Job]:
        """The jobs as they now stand in the panel, with the user's edits.

        Example:
            >>> panel = ts.widgets.JobsPanel(ts.Lab(), ts.workloads.examples())
            >>> [job.max_slowdown for job in panel.jobs]
        """
        self._read_form()
        return list(self._batch.jobs)

    def _read_form(self) -> None:
        """Bring the batch up to date with what has been typed."""
        with self._reading:
            if (draft := self._form.read()) == self._draft:
                return
            batch = self._batch
            try:
                (jobs, batch.search), batch.mistake = draft.read(), ""
            except InputError as error:
                jobs, batch.search, batch.mistake = [], None, str(error)
            self._draft, batch.typed = draft, tuple(jobs)

    def _run(self) -> Run:
        self._read_form()
        run = self._start.start()
        if self._is_alone and not self._parts:
            self.children += (results := self._part(lambda: ResultsPanel(self._lab)),)
            results._set_shown(True)
        return run

    def _add_pasted(self) -> None:
        with self._reading:
            self._read_form()
            batch = self._batch
            if not batch.typed:
                raise InputError(batch.mistake or "There is no command in the box.")
            if batch.listed:
                check_addition(batch.typed)
            with batch.hold_trait_notifications():
                batch.listed, batch.typed = batch.jobs, ()
            self._form.fill(Draft(limit=batch.limit))

    def _add_examples(self) -> None:
        check_limit(self._batch.limit, name="The limit")
        self._batch.listed = self._batch.with_added(workloads.examples(self._batch.limit))

    def _run_profiles(self) -> None:
        self._read_form()
        options = {"refresh": self._again.value, "probes": self._probes.value}
        profile_batch(self._lab, self._batch, self._activity, self._profile, **options)

    def _refresh(self) -> float | None:
        self._read_form()
        batch, jobs = self._batch, self._batch.jobs
        self._preview.value = preview_of(list(batch.typed), bool(batch.search))
        set_visible(self._add, batch.typed and not batch.search)
        set_visible(self._examples, not (batch.typed or batch.mistake))
        set_visible(self._clear, batch.listed)
        set_visible(self._profiling, jobs)
        again_s = self._start.refresh()
        self._show_profiles(tuple(startable(self._lab, batch)))
        return again_s

    def _show_profiles(self, jobs: tuple[Job, ...]) -> None:
        batch = self._lab._batch(jobs)
        frame = self._lab.profiles(batch).to_frame()
        lacking = len(jobs) - frame.name.nunique()
        lines = [_EMPTY] * (not self._batch.jobs and not self._batch.mistake)
        lines += [_DEVICE_IGNORED] * any("CUDA_VISIBLE_DEVICES=" in job.cmd for job in jobs)
        for workers in sorted({job.workers for job in jobs} - {1}):
            lines.append(
                f"{workers} workers: {markup.listed([j.name for j in jobs if j.workers == workers])}."
            )
        if lacking:
            lines.append(
                f"{lacking:,} of {len(jobs):,} not profiled. That is needed only for a forecast under Plan."
            )
        elif jobs:
            lines.append("All are profiled. Plan says how they will share, and Heatmap says why.")
        # Siblings have one profile. Whoever only types a sweep has not asked to see it.
        is_wanted = self._batch.listed or self._batch.learned
        firsts = set({job.profile_key: job.name for job in reversed(batch) if is_wanted}.values())
        shown = frame[frame.name.isin(firsts)]
        for note, same in shown[shown.note != ""].groupby("note"):
            lines.append(f"{markup.listed(same.name.tolist())}: {note!s}.")
        set_visible(self._again, len(frame))
        self._status.value = Markup().join(map(markup.note, lines))
        if (about := (shown.name.tolist(), self._batch.learned)) != self._charted:
            profiles = self._lab.profiles([job for job in batch if job.name in firsts])
            self._charts.draw(
                *[profile_comparison(profiles), utilisation_traces(profiles)] if len(shown) else []
            )
            self._charted = about
        if jobs and is_wanted and not lacking:
            self._batch.profiled = self._batch.learned
