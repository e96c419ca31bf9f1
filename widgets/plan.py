"""The panel that shows the chosen pairs and the forecast, and has the Run button."""

import threading
from collections.abc import Iterable

import ipywidgets
import traitlets
from markupsafe import Markup

from tensorshare.api.lab import Lab
from tensorshare.api.results.pairs import Pairs
from tensorshare.api.run import Run
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job
from tensorshare.widgets import markup
from tensorshare.widgets.batch import NO_JOBS, Batch
from tensorshare.widgets.lab_charts import finish_times
from tensorshare.widgets.panel import Panel, checked, labelled, row, set_options, set_visible
from tensorshare.widgets.running import RunPanel
from tensorshare.widgets.view import Charts

_MOST_LISTED = 50
_RULES = "A pinned pair starts together. A forbidden pair never shares. The run decides the rest as it goes."


class PlanPanel(Panel):
    """A panel of the chosen pairs and the forecast finish time. Pin or forbid a pair, and press Run.

    Attributes:
        run: The latest run that the panel started, or None.

    Example:
        >>> ts.widgets.PlanPanel(ts.Lab(), ts.workloads.examples())
    """

    run = traitlets.Instance(Run, allow_none=True)

    def __init__(self, lab: Lab, jobs: Job | Iterable[Job] | Batch) -> None:
        self._lab, self._batch = checked(lab), Batch.of(jobs)
        super().__init__(lab.path)
        self._starting = threading.Lock()
        self._started: tuple[Job, ...] = ()
        self._pairs, self._rules = ipywidgets.HTML(markup.words("Choosing pairs…")), ipywidgets.HTML()
        self._why_no_forecast, self._charts, self._following = ipywidgets.HTML(), Charts(), ipywidgets.VBox()
        self._a, self._b = (ipywidgets.Dropdown(**labelled(label, "230px")) for label in ("Pair", "and"))
        self._run_button = self._button("Run", self.start, button_style="primary", icon="play")
        self._rule_controls = row(
            self._a,
            self._b,
            self._button("Pin", lambda: self._rule(pin=True), icon="thumb-tack"),
            self._button("Forbid", lambda: self._rule(pin=False), icon="ban"),
            self._button("Clear pins and bans", self._clear_rules),
        )
        self._batch.observe(self._request, ["jobs", "pin", "forbid", "learned"])
        if self._shown:  # In a dashboard, the run has a tab of its own instead.
            self.observe(self._follow, "run")
        self._picked: tuple[str, ...] = ()
        self._lay_out(
            [self._pairs, self._rule_controls, self._rules],
            [self._why_no_forecast, self._charts, row(self._run_button), self._following],
        )

    def start(self) -> Run:
        """Start the jobs as the Run button does, and return their run.

        While the panel's latest run is still going, this returns that run and starts nothing.

        Raises:
            InputError: There are no jobs, or they have changed since the run that is still going began.

        Example:
            >>> panel = ts.widgets.PlanPanel(ts.Lab(), ts.workloads.examples())
            >>> report = panel.start().wait()
        """
        with self._starting:
            batch, run = self._batch, self.run
            if not batch.jobs:
                raise InputError(NO_JOBS)
            if run is None or run.finished:
                self._run_button.disabled, self._started = True, batch.jobs
                try:
                    self.run = run = self._lab.run(batch.jobs, pin=batch.pin, forbid=batch.forbid)
                finally:
                    self._run_button.disabled = False
            elif batch.jobs != self._started:
                raise InputError(
                    f"Run {run.id} is still going, with the jobs as they were. Wait, or cancel it."
                )
            return run

    def _follow(self, _: object) -> None:
        run = self.run
        assert run
        while self._parts:
            self._parts.pop().close()
        self._following.children = [panel := self._part(lambda: RunPanel(run))]
        panel._set_shown(True)

    def _rule(self, pin: bool) -> None:
        """Pin the pair in the two dropdowns, or forbid it if `pin` is false."""
        batch, pair = self._batch, (self._a.value, self._b.value)
        # A new pin frees both jobs from their old ones.
        pins = [p for p in batch.pin if (set(p).isdisjoint(pair) if pin else set(p) != set(pair))]
        bans = [p for p in batch.forbid if set(p) != set(pair)]
        (pins if pin else bans).append(pair)
        self._lab.select_pairs(batch.jobs, pin=pins, forbid=bans)  # This raises if the rule cannot be kept.
        with batch.hold_trait_notifications():
            batch.pin, batch.forbid = tuple(pins), tuple(bans)

    def _clear_rules(self) -> None:
        self._batch.pin = self._batch.forbid = ()

    def _refresh(self) -> None:
        batch, jobs = self._batch, self._batch.jobs
        self._fill_dropdowns([job.name for job in jobs])
        set_visible(self._run_button, jobs)
        rules = [f"Pinned: {a} and {b}." for a, b in batch.pin] + [
            f"Forbidden: {a} and {b}." for a, b in batch.forbid
        ]
        self._rules.value = Markup().join(map(markup.words, rules or [_RULES])) if len(jobs) > 1 else ""
        listed, charts, why_not = markup.words("" if jobs else NO_JOBS), [], ""
        try:
            if jobs:
                pairs = self._lab.select_pairs(jobs, pin=batch.pin, forbid=batch.forbid)
                self._pairs.value = listed = _listed(pairs)
                try:
                    charts = [finish_times(self._lab.forecast(jobs, pin=batch.pin, forbid=batch.forbid))]
                except InputError as error:  # A job lacks a profile or a length, but can still run.
                    why_not = f"No forecast. {error}"
        finally:  # An error must not leave an outdated plan on show.
            self._pairs.value, self._why_no_forecast.value = listed, markup.words(why_not)
            self._charts.draw(*charts)

    def _fill_dropdowns(self, names: list[str]) -> None:
        set_visible(self._rule_controls, len(names) > 1)
        set_options(self._a, names)
        set_options(self._b, names)
        if self._batch.picked and self._batch.picked != self._picked:
            self._a.value, self._b.value = self._picked = self._batch.picked
        elif len(names) > 1 and self._a.value == self._b.value:
            self._b.value = next(name for name in names if name != self._a.value)


def _listed(pairs: Pairs) -> Markup:
    frame = pairs.to_frame()
    shown = frame[frame.chosen] if pairs.pairs else frame.head(6)
    rows = [
        (p.job, p.partner, markup.duration(p.saved_s), p.reason)  # type: ignore[arg-type]
        for p in shown.head(_MOST_LISTED).itertuples()
    ]
    more = f", and {len(pairs.alone) - _MOST_LISTED:,} more" if len(pairs.alone) > _MOST_LISTED else ""
    return Markup().join(
        [
            markup.words(pairs.heading, bold=True),
            markup.table(["job", "partner", "saves", "why" if pairs.pairs else "why not"], rows)
            if rows
            else "",
            markup.words(f"Alone: {', '.join(pairs.alone[:_MOST_LISTED])}{more}.")
            if pairs.pairs and pairs.alone
            else "",
        ]
    )
