"""The editable list of a batch's jobs, which is shown a page at a time."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import ipywidgets

from tensorshare.core.arguments import check_limit
from tensorshare.core.errors import InputError
from tensorshare.core.functions import is_call
from tensorshare.core.job import Job, changed, secrets_of_job
from tensorshare.widgets import markup
from tensorshare.widgets.batch import Batch
from tensorshare.widgets.panel import labelled, set_options, set_visible

PAGE = 10
_WIDTHS = {
    "name": "2 1 0",
    "cmd": "5 1 0",
    "max_slowdown": "0 0 60px",
    "steps": "0 0 80px",
}  # These are flexes.
_HEADER = {"name": "name", "cmd": "command", "max_slowdown": "limit", "steps": "steps"}

Guard = Callable[[], AbstractContextManager[None]]  # Its context shows any error in the panel.


class JobList(ipywidgets.VBox):
    """A table of the batch's listed jobs, in which the user edits a job or removes it."""

    def __init__(self, batch: Batch, guard: Guard) -> None:
        self._batch, self._guard = batch, guard
        self._rows: list[_Row] = []
        self._page, self._body = ipywidgets.Dropdown(**labelled("Jobs")), ipywidgets.VBox()
        titles = [
            ipywidgets.HTML(markup.words(text, bold=True), layout={"flex": _WIDTHS[field]})
            for field, text in _HEADER.items()
        ]
        super().__init__([self._page, ipywidgets.HBox(titles, layout={"padding": "0 40px 0 0"}), self._body])
        self._page.observe(self._fill, "value")
        batch.observe(self._fill, "listed")
        self._fill()

    def close(self) -> None:
        """Stop following the batch, and remove the widget."""
        if self.comm:
            self._batch.unobserve(self._fill, "listed")
        super().close()

    def _fill(self, *_: object) -> None:
        jobs = self._batch.listed
        set_options(self._page, [f"{first + 1} to {first + PAGE}" for first in range(0, len(jobs), PAGE)])
        set_visible(self._page, len(jobs) > PAGE)
        set_visible(self, jobs)
        shown = jobs[PAGE * (self._page.index or 0) :][:PAGE]
        self._rows += [_Row(self._batch, self._guard) for _ in shown[len(self._rows) :]]
        for at, line in enumerate(self._rows):
            line.show(shown[at] if at < len(shown) else None)
        self._body.children = self._rows


class _Row(ipywidgets.HBox):
    """One job's line in the list. It is reused for another job when the page changes."""

    def __init__(self, batch: Batch, guard: Guard) -> None:
        self._batch, self._guard = batch, guard
        self._job: Job | None = None
        self.fields = {
            field: ipywidgets.Text(continuous_update=False, layout={"width": "0", "flex": width})
            for field, width in _WIDTHS.items()
        }
        self.fields["steps"].placeholder = "unknown"
        self.remove = ipywidgets.Button(
            icon="trash", tooltip="Remove", layout={"width": "36px", "flex": "none"}
        )
        self.remove.on_click(lambda _: self._job and batch.change(self._job.name, None))
        for field, box in self.fields.items():
            box.observe(lambda change, field=field: self._edit(field, change.new), "value")
        super().__init__([*self.fields.values(), self.remove])

    def show(self, job: Job | None) -> None:
        """Fill the row with this job, or hide the row if `job` is None."""
        self._job = None  # Otherwise filling the boxes would be taken for an edit.
        set_visible(self, job)
        if job:
            texts = (job.name, job.line, f"{job.max_slowdown:g}", str(job.steps or ""))
            for box, text in zip(self.fields.values(), texts, strict=True):
                box.value = text
            command = self.fields["cmd"]
            command.disabled = is_call(job.cmd)
            command.tooltip = "A function is edited in its own cell." if command.disabled else job.line
        self._job = job

    def _edit(self, field: str, text: str) -> None:
        if job := self._job:
            with self._guard():
                try:
                    self._batch.change(job.name, _edited(job, field, text.strip()))
                except InputError:
                    self.show(job)
                    raise


def _edited(job: Job, field: str, text: str) -> Job:
    if field != "cmd":
        return changed(job, **{field: _value(field, text)})
    if secrets_of_job(job) and "***" in text:
        raise InputError("The command's secret is shown as ***. Type it again in place of that.")
    # What a sweep has said of the old command need not hold for the new one.
    return changed(job, cmd=text, **dict.fromkeys(("sweep", "parameters", "workload") if job.sweep else ()))


def _value(field: str, text: str) -> Any:
    """Parse the text of a box as that field of a job. An empty box means unknown steps, or no limit."""
    if field == "name":
        return text
    if not text:
        return None if field == "steps" else math.inf
    try:
        value = float(text) if field == "max_slowdown" or "e" in text.lower() else int(text)
    except ValueError:
        example = "5000" if field == "steps" else "1.3"
        raise InputError(f"The {_HEADER[field]} must be a number such as {example}, not {text!r}.") from None
    if field == "max_slowdown":
        check_limit(value, name="The limit")
    return value
