"""Notebook panels, and their charts as plain functions. They only call the API and show its results."""

from tensorshare.widgets.charts import heatmap, held_out, predicted_vs_actual
from tensorshare.widgets.plan import PlanPanel

__all__ = ["PlanPanel", "heatmap", "held_out", "predicted_vs_actual"]
