"""The panel that compares policies on a simulated cluster."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets

from tensorshare import datasets
from tensorshare.api.lab import Lab
from tensorshare.core.arguments import check_count, check_limit
from tensorshare.core.errors import InputError
from tensorshare.datasets.public_traces import PHILLY
from tensorshare.datasets.tables.measurements import Measurements
from tensorshare.datasets.traces.synthetic import synthetic_trace
from tensorshare.scheduling.policies import POLICIES
from tensorshare.simulation.comparison import Comparison
from tensorshare.simulation.result import Simulation
from tensorshare.widgets import markup
from tensorshare.widgets.activity import Activity
from tensorshare.widgets.panel import Panel, checked, labelled, row, set_options, set_visible
from tensorshare.widgets.simulation_charts import slowdown_distribution, timeline, tradeoff
from tensorshare.widgets.view import Charts

_FILE, _V100 = "a CSV file", "Gavel's V100 (download)"
_TRACES: dict[str, Callable[[], Any]] = {
    "synthetic: 150 jobs, work for 5 GPUs": partial(synthetic_trace, 150, load=5),
    "synthetic: 600 jobs, work for 20 GPUs": partial(synthetic_trace, 600, load=20),
    **{f"Philly {cluster} (download)": partial(datasets.philly, cluster) for cluster in PHILLY},
}
_TABLES: dict[str, Callable[[], Measurements]] = {
    "bundled, from a CPU core": partial(datasets.bundled, llms=True),
    _V100: partial(datasets.gavel, "v100"),
    "Gavel's P100 (download)": partial(datasets.gavel, "p100"),
    "Gavel's K80 (download)": partial(datasets.gavel, "k80"),
}
_PREDICTOR_CHOICES = ["two model families in three", "nothing"]
_TICKED = ("tensorshare", "dedicated", "blind")
_EMPTY = 'Press Compare: it runs no job. "dedicated" is one job on each GPU, and "blind" is always two.'


class SimulatorPanel(Panel):
    """A panel that compares policies on the trace, number of GPUs and slowdown limit that you pick.

    Args:
        lab: A lab whose measurements are also offered as the speeds to simulate.

    Attributes:
        comparison: The result of the latest comparison, or None.

    Example:
        >>> ts.widgets.SimulatorPanel()
    """

    def __init__(self, lab: Lab | None = None) -> None:
        self._tables = _TABLES if lab is None else _TABLES | {"this lab's": checked(lab).measurements}
        super().__init__(lab and lab.path)
        self.comparison: Comparison | None = None
        self._trace = ipywidgets.Dropdown(options=[*_TRACES, _FILE], **labelled("Trace"))
        self._path = ipywidgets.Text(
            placeholder="jobs.csv, with arrival_s and duration_s", **labelled("Path", "320px")
        )
        self._speeds = ipywidgets.Dropdown(options=list(self._tables), **labelled("Speeds"))
        self._predictor = ipywidgets.Dropdown(options=_PREDICTOR_CHOICES, **labelled("Measured at the start"))
        self._gpus = ipywidgets.IntText(4, **labelled("GPUs", "130px"))
        self._limit = ipywidgets.FloatText(1.3, step=0.05, **labelled("Limit", "130px"))
        self._policies = [
            ipywidgets.Checkbox(name in _TICKED, indent=False, **labelled(name))
            for name in (*POLICIES, "oracle")
        ]
        self._compare = self._button("Compare", self._simulate, button_style="primary", icon="play")
        self._activity, self._table, self._charts = Activity(), ipywidgets.HTML(), Charts()
        self._timeline = ipywidgets.Dropdown(**labelled("Timeline of"))
        self._trace.observe(self._on_trace, "value")
        self._timeline.observe(self._request, "value")
        set_visible(self._path, False)
        controls = [
            row(self._trace, self._path, self._speeds),
            row(self._gpus, self._limit, self._predictor),
            row(*self._policies),
            row(self._compare, self._activity),
        ]
        self._lay_out(controls, [self._table, self._timeline, self._charts])

    def _on_trace(self, _: object) -> None:
        set_visible(self._path, self._trace.value == _FILE)
        if self._trace.value.startswith("Philly") and not self._speeds.value.startswith("Gavel"):
            self._speeds.value = _V100  # The Philly traces name Gavel's models.

    def _simulate(self) -> None:
        # These are imported late, since scipy is slow to load and the other panels may never need it.
        from tensorshare import compare, fit

        policies = [box.description for box in self._policies if box.value]
        if not policies:
            raise InputError("Tick at least one policy.")
        check_count(**{"The number of GPUs": self._gpus.value})
        check_limit(self._limit.value, name="The limit")
        if self._trace.value == _FILE and not self._path.value.strip():
            raise InputError("Give the path of the trace.")
        with self._activity.running(self._compare, "Cancelled.") as progress:
            progress(0, None, "Loading")
            trace = self._path.value.strip() if self._trace.value == _FILE else _TRACES[self._trace.value]()
            truth, model = self._tables[self._speeds.value](), None
            if not truth.slowdowns:
                raise InputError("This lab has measured no pairs yet. Measure some, or choose other speeds.")
            if self._predictor.value != "nothing":
                model = fit(truth.hold_out(sorted(set(truth.families.values()))[2::3]), "xgboost")
            self.comparison = compare(
                trace, truth, model, self._gpus.value, policies, self._limit.value, progress=progress
            )
            self._request()

    def _refresh(self) -> None:
        comparison = self.comparison
        set_visible(self._timeline, comparison)
        if comparison is None:
            self._table.value = markup.words(_EMPTY)
            return
        results = {result.setting.policy: result for result in comparison.results}
        set_options(self._timeline, list(results))
        header = [
            "policy",
            "over their limit",
            "GPU-hours saved",
            "all done after",
            "mean completion",
            "95% start within",
        ]
        rows = [
            [
                r["policy"],
                f"{r['violation_rate']:.1%}",
                f"{round(r['gpu_hours_saved'], 3) + 0:.1%}",
                *(markup.duration(r[name]) for name in ("makespan_s", "mean_jct_s", "p95_wait_s")),
            ]
            for r in comparison.to_frame().to_dict("records")
        ]
        heading = f"{comparison.heading}: {_setting(comparison.results[0])}"
        self._table.value = (
            markup.words(heading, bold=True)
            + markup.table(header, rows)
            + markup.words(" ".join(comparison.notes))
        )
        self._charts.draw(
            timeline(results[self._timeline.value]), tradeoff(comparison), slowdown_distribution(comparison)
        )


def _setting(simulation: Simulation) -> str:
    """Say how many GPUs were simulated, and under which limits, since a trace may bring its own."""
    gpus, limits = f"{simulation.setting.devices:,} GPUs", simulation.to_frame().max_slowdown
    if (limits == simulation.setting.max_slowdown).all():
        return f"{gpus}, limit {simulation.setting.max_slowdown:g}"
    if limits.nunique() == 1:
        return f"{gpus}, limit {limits.min():g} from the trace's own column"
    return f"{gpus}, limits from {limits.min():g} to {limits.max():g} by the trace's own column"
