"""The panel that says what will happen to a batch, and has the Run button."""

from collections.abc import Iterable, Iterator

import ipywidgets
import traitlets
from markupsafe import Markup

from tensorshare.api import planning
from tensorshare.api.lab import Lab
from tensorshare.api.prospects import Prospect, prospect_of
from tensorshare.api.run import Run
from tensorshare.core.job import Job
from tensorshare.core.pairing import Pairing
from tensorshare.widgets import markup
from tensorshare.widgets.activity import Activity
from tensorshare.widgets.batch import NO_JOBS, Batch
from tensorshare.widgets.drawing import BLUE, GREY
from tensorshare.widgets.panel import Panel, checked, labelled, row, set_options, set_visible
from tensorshare.widgets.running import RunPanel
from tensorshare.widgets.start_row import StartRow, profile_batch, startable
from tensorshare.widgets.timeline_chart import filled_forecast
from tensorshare.widgets.view import Charts

_RULES = "A pinned pair starts together. A forbidden pair never shares. The run decides the rest as it goes."


class PlanPanel(Panel):
    """A panel of the expected groups, the time shared and in turn, and what only running will tell.

    Pin or forbid a pair, and press Run.

    Attributes:
        run: The latest run that the panel started, or None.

    Example:
        >>> ts.widgets.PlanPanel(ts.Lab(), ts.workloads.examples())
    """

    run = traitlets.Instance(Run, allow_none=True)

    def __init__(self, lab: Lab, jobs: Job | Iterable[Job] | Batch) -> None:
        self._lab, self._batch = checked(lab), (batch := Batch.of(jobs))
        super().__init__(lab.path)
        self._planned: tuple[object, ...] = ()
        self._picked: tuple[str, ...] = ()
        self._plan, self._rules = ipywidgets.HTML(), ipywidgets.HTML()
        self._activity, self._charts, self._following = Activity(), Charts(), ipywidgets.VBox()
        self._profile = self._button(
            "Profile", lambda: profile_batch(lab, batch, self._activity, self._profile), icon="tachometer"
        )
        self._start = StartRow(self, lab, batch, self.start, self._profile)
        self._a, self._b = (ipywidgets.Dropdown(**labelled(label, "270px")) for label in ("Pair", "and"))
        self._clear = self._button("Clear pins and bans", self._clear_rules)
        self._rule_controls = row(
            self._a,
            self._b,
            self._button("Pin", lambda: self._rule(pin=True), icon="thumb-tack"),
            self._button("Forbid", lambda: self._rule(pin=False), icon="ban"),
            self._clear,
        )
        batch.observe(self._on_change, ["jobs", "pin", "forbid"])
        batch.observe(self._request, "learned")
        batch.observe(self._activity.forget, "jobs")
        batch.observe(lambda change: change.new and self.set_trait("run", change.new), "run")
        for choice in (self._a, self._b):
            choice.observe(self._on_change, "value")
        if self._shown:  # In a dashboard, the run has a tab of its own instead.
            self.observe(self._follow, "run")
        self._lay_out(
            [self._plan, self._start, self._activity, self._rules, self._rule_controls],
            [self._charts, self._following],
        )

    def start(self) -> Run:
        """Start the jobs as the Run button does, and return their run.

        Jobs that a run is still going with are not queued again, and any others are added to that run.

        Raises:
            InputError: There is no job that can start.

        Example:
            >>> panel = ts.widgets.PlanPanel(ts.Lab(), ts.workloads.examples())
            >>> report = panel.start().wait()
        """
        run = self._start.start()
        for part in self._parts:
            part._request()
        return run

    def _follow(self, _: object) -> None:
        run = self.run
        assert run
        while self._parts:
            self._parts.pop().close()
        self._following.children = [panel := self._part(lambda: RunPanel(run))]
        panel._set_shown(True)

    def _set_shown(self, shown: bool) -> None:
        self._planned = ()  # A run may have measured more meanwhile.
        super()._set_shown(shown)

    def _rule(self, pin: bool) -> None:
        """Pin the pair in the two dropdowns, or forbid it if `pin` is false."""
        lab, batch, pair = self._lab, self._batch, (self._a.value, self._b.value)
        # A new pin frees both jobs from their old ones.
        pins = [p for p in batch.pin if (set(p).isdisjoint(pair) if pin else set(p) != set(pair))]
        bans = [p for p in batch.forbid if set(p) != set(pair)]
        (pins if pin else bans).append(pair)
        jobs = planning.with_lengths(lab._store, lab._batch(batch.jobs))
        planning.check_pins(lab._store, lab._devices[0], jobs, Pairing.of(jobs, pins, bans))
        with batch.hold_trait_notifications():
            batch.pin, batch.forbid = tuple(pins), tuple(bans)

    def _clear_rules(self) -> None:
        self._batch.pin = self._batch.forbid = ()

    def _refresh(self) -> float | None:
        batch, jobs = self._batch, startable(self._lab, self._batch)
        names = [] if batch.search else [job.name for job in jobs]
        self._fill_dropdowns(names)
        rules = [f"Pinned: {a} and {b}." for a, b in batch.pin]
        rules += [f"Forbidden: {a} and {b}." for a, b in batch.forbid]
        set_visible(self._clear, rules)
        self._rules.value = Markup().join(map(markup.note, rules or [_RULES] * (len(names) > 1)))
        set_visible(self._start, batch.jobs or batch.mistake)
        again_s = self._start.refresh()
        if (about := (jobs, batch.mistake, batch.pin, batch.forbid, batch.learned)) != self._planned:
            self._show_plan(jobs)
            self._planned = about
        return again_s

    def _show_plan(self, jobs: list[Job]) -> None:
        batch, kind, prospect = self._batch, self._lab._devices[0].kind, None
        words = markup.words("" if batch.jobs or batch.mistake else NO_JOBS)
        try:
            if jobs:
                self._plan.value = markup.words("Working out the plan…")
                prospect = prospect_of(self._lab, jobs, batch.pin, batch.forbid)
                words = Markup().join(_in_words(prospect, len(jobs), kind))
        finally:  # An error must not leave an outdated plan on show.
            self._plan.value = words
            set_visible(self._profile, prospect and prospect.unprofiled)
            spans = prospect.spans if prospect and prospect.times else None
            self._charts.draw(*[filled_forecast(spans, kind)] if spans else [])

    def _fill_dropdowns(self, names: list[str]) -> None:
        set_visible(self._rule_controls, len(names) > 1)
        set_options(self._a, names)
        set_options(self._b, names)
        picked = self._batch.picked
        if picked and picked != self._picked and set(picked) <= set(names):
            self._a.value, self._b.value = self._picked = picked
        elif len(names) > 1 and self._a.value == self._b.value:
            self._b.value = next(name for name in names if name != self._a.value)


def _in_words(prospect: Prospect, count: int, kind: str) -> Iterator[Markup]:
    """Yield the time, the groups, and what the run will find out."""
    unprofiled, stepless, endless, _, times, groups = prospect
    played = count - len(unprofiled) - len(stepless)
    jobs = markup.counted(count) if played == count or not times else f"{played:,} of the {count:,} jobs"
    if times:
        shared, in_turn = map(markup.duration, times)
        yield markup.headline(f"{jobs}: about {shared}, against {in_turn} in turn")
        bars = zip(("as planned", "in turn"), times, (BLUE, GREY), strict=True)
        for label, seconds, colour in bars:
            yield markup.words(markup.bar([(seconds / max(*times, 1e-9), colour)], label, width=300))
    else:
        yield markup.headline(f"{jobs}: the time will be known once they run")
    if groups:
        rows = [(name, len(group), markup.listed(group)) for name, group in groups.items()]
        yield markup.table(["device", "jobs at once", "its largest group"], rows)
        yield markup.note(f"Simulated from the profiles on {kind}, as if nothing else ran there.")
    yield markup.words("What the run will find out by trying", bold=True)
    if unprofiled:
        yield markup.words(
            f"How many can share: there is no profile of {_named(unprofiled, count)}. The run times each "
            "kind of job alone for a few seconds, and then lets more join for as long as all keep their "
            "limits. Press Profile to know beforehand."
        )
    if endless:
        yield markup.words(
            f"How long they take: nothing says how many steps {_named(endless, count)} will take. The first "
            "to end will show that."
        )
    if stepless:
        yield markup.words(
            f"How long they take: no steps were seen in {_named(stepless, count)}. A job's limit cannot be "
            "held without steps, so such a job runs alone."
        )
    if groups:
        yield markup.words(
            "The real slowdowns: each job that joins a group is timed there, and is put back to wait if "
            "sharing does not pay. So the groups may turn out larger or smaller."
        )


def _named(names: list[str], count: int) -> str:
    return "these jobs" if len(names) == count > 1 else markup.listed(names)
