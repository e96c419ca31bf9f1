"""The controls that suspend, resume, move, cancel and retry a run's jobs."""

import time
from functools import partial

import ipywidgets
from markupsafe import Markup

from tensorshare.api.results.actions import actions_for
from tensorshare.api.results.report import Report
from tensorshare.api.run import Run
from tensorshare.widgets import markup
from tensorshare.widgets.panel import Panel, labelled, row, set_obstacle, set_options, set_visible

ARMED_S = 10.0
# These are the label and the icon of the button for each method of `Run`.
_BUTTONS = {
    "suspend": ("Suspend", "pause"),
    "resume": ("Resume", "play"),
    "migrate": ("Move", "arrow-right"),
    "cancel": ("Cancel job", "stop"),
    "retry": ("Retry job", "redo"),
}


class Steering(ipywidgets.VBox):
    """A choice of job, and the buttons that suit its state. Under them is why any is disabled.

    Attributes:
        job: The dropdown of the jobs' names.
    """

    def __init__(self, host: Panel) -> None:
        self._host, self._armed_until = host, 0.0
        self._run: Run | None = None
        self._about: tuple[object, ...] = ()
        self.job = ipywidgets.Dropdown(**labelled("Job", "300px"))
        self._to, self._why = ipywidgets.Dropdown(**labelled("to")), ipywidgets.HTML()
        self._buttons = {
            action: host._button(label, partial(self._act, action), icon=icon)
            for action, (label, icon) in _BUTTONS.items()
        }
        self._cancel_all = host._button("Cancel all", self._cancel_run, icon="stop")
        self.job.observe(host._on_change, "value")
        buttons = list(self._buttons.values())
        super().__init__([row(self.job, *buttons[:3], self._to, *buttons[3:], self._cancel_all), self._why])
        set_visible(self, False)

    def show(self, run: Run, report: Report) -> None:
        """Offer what can be done with the chosen job, as the report has it."""
        self._run, entries = run, report._entries
        set_options(self.job, list(entries))
        set_visible(self, entries)
        if not (entry := entries.get(self.job.value)):
            return
        if 0 < self._armed_until < time.monotonic():
            self._arm(False)
        actions, about = actions_for(entry), (run.id, entry.name, entry.attempt, entry.status.state)
        if about != self._about:  # An error was about the job as it was.
            self._about, self._host._error.value = about, ""
        here = [report._labels.get(address, "").partition(",")[0] for address in entry.status.addresses]
        set_options(self._to, [name for name in run.devices if name not in here])
        if len(run.devices) < 2:
            actions.pop("migrate", None)
        for action, button in self._buttons.items():
            set_visible(button, action in actions)
            set_obstacle(button, actions.get(action, "") and _cannot([action], actions[action]))
        set_visible(self._to, actions.get("migrate") == "")
        set_visible(self._cancel_all, not run.finished)
        self._why.value = Markup().join(
            markup.note(_cannot([action for action in actions if actions[action] == why], why))
            for why in dict.fromkeys(filter(None, actions.values()))
        )

    def as_html(self) -> Markup:
        """Return nothing, since a saved notebook has no buttons to explain."""
        return Markup()

    def _act(self, action: str) -> None:
        getattr(self._run, action)(self.job.value, *[self._to.value] * (action == "migrate"))
        self._host._request()

    def _cancel_run(self) -> None:
        """Cancel every job, but only on a second press, since days of work may be at stake."""
        is_sure = time.monotonic() < self._armed_until
        self._arm(not is_sure)
        if is_sure and self._run:
            self._run.cancel()
            self._host._request()

    def _arm(self, armed: bool) -> None:
        self._armed_until = time.monotonic() + ARMED_S if armed else 0.0
        self._cancel_all.description = "Press again to cancel all" if armed else "Cancel all"


def _cannot(actions: list[str], why: str) -> str:
    return f"Cannot {' or '.join(_BUTTONS[action][0].lower() for action in actions)} this job: {why}."
