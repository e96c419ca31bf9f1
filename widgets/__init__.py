"""Notebook panels, and their charts as plain functions. They only call the API and show its results.

Example:
    >>> ts.widgets.Dashboard(ts.Lab())
"""

from tensorshare.widgets.dashboard import Dashboard
from tensorshare.widgets.devices import DevicesPanel
from tensorshare.widgets.gradients import GradientsPanel
from tensorshare.widgets.group_chart import group_sizes
from tensorshare.widgets.heatmap_chart import heatmap
from tensorshare.widgets.jobs import JobsPanel
from tensorshare.widgets.lab_charts import device_usage, finish_times, profile_comparison, utilisation_traces
from tensorshare.widgets.latency_chart import latency_history
from tensorshare.widgets.metric_charts import metric_curves
from tensorshare.widgets.packing import PackingPanel
from tensorshare.widgets.packing_charts import correlation_heatmap, packed_utilisation
from tensorshare.widgets.pairs import HeatmapPanel
from tensorshare.widgets.pipeline_chart import pipeline_timeline
from tensorshare.widgets.plan import PlanPanel
from tensorshare.widgets.prediction_charts import held_out, predicted_vs_actual
from tensorshare.widgets.report import save_report
from tensorshare.widgets.results import ResultsPanel
from tensorshare.widgets.run_charts import slowdown_history
from tensorshare.widgets.running import RunPanel
from tensorshare.widgets.simulation_charts import slowdown_distribution, timeline, tradeoff
from tensorshare.widgets.simulator import SimulatorPanel
from tensorshare.widgets.timeline_chart import run_timeline
from tensorshare.widgets.view import show

__all__ = [
    "Dashboard",
    "DevicesPanel",
    "GradientsPanel",
    "HeatmapPanel",
    "JobsPanel",
    "PackingPanel",
    "PlanPanel",
    "ResultsPanel",
    "RunPanel",
    "SimulatorPanel",
    "correlation_heatmap",
    "device_usage",
    "finish_times",
    "group_sizes",
    "heatmap",
    "held_out",
    "latency_history",
    "metric_curves",
    "packed_utilisation",
    "pipeline_timeline",
    "predicted_vs_actual",
    "profile_comparison",
    "run_timeline",
    "save_report",
    "show",
    "slowdown_distribution",
    "slowdown_history",
    "timeline",
    "tradeoff",
    "utilisation_traces",
]
