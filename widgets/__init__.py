"""Notebook panels, and their charts as plain functions. They only call the API and show its results."""

from tensorshare.widgets.charts import heatmap, held_out, predicted_vs_actual
from tensorshare.widgets.plan import PlanPanel
from tensorshare.widgets.simulation_charts import slowdown_distribution, timeline, tradeoff

__all__ = [
    "PlanPanel",
    "heatmap",
    "held_out",
    "predicted_vs_actual",
    "slowdown_distribution",
    "timeline",
    "tradeoff",
]
