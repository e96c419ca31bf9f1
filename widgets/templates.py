"""Charts whose layout is built once, so that a live panel pays only for their data.

Altair takes up to a second to build and serialise a layered chart, however little data it has.
"""

import functools
import json
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import altair as alt
import pandas as pd

from tensorshare.widgets.drawing import title

Layout = Callable[..., alt.TopLevelMixin]


class Filled(NamedTuple):
    """A chart, as a layout and what fills it.

    Attributes:
        layout: A function that builds the chart from `arguments`. It refers to its data by name.
        datasets: The rows of each named dataset.
        heading: The title, followed by any subtitles.
    """

    layout: Layout
    arguments: tuple[Hashable, ...]
    datasets: dict[str, pd.DataFrame | list[dict[str, Any]]]
    heading: tuple[str, ...]

    def chart(self) -> Any:
        """Return an Altair chart that the caller may change."""
        chart: Any = self.layout(*self.arguments)
        chart.title = title(*self.heading)
        chart.datasets = {name: json.loads(_json(rows)) for name, rows in self.datasets.items()}
        return chart

    def spec(self) -> str:
        """Return the chart's Vega-Lite specification as JSON."""
        datasets = ",".join(f'"{name}":{_json(rows)}' for name, rows in self.datasets.items())
        heading = json.dumps({"text": self.heading[0], "subtitle": self.heading[1:], "anchor": "start"})
        return (
            f'{_layout_spec(self.layout, self.arguments)[:-1]},"title":{heading},"datasets":{{{datasets}}}}}'
        )


def named(dataset: str) -> alt.Chart:
    """Return a chart of the dataset of this name."""
    return alt.Chart(alt.NamedData(dataset))


@functools.lru_cache(maxsize=32)
def _layout_spec(layout: Layout, arguments: tuple[Hashable, ...]) -> str:
    return json.dumps(layout(*arguments).to_dict(validate=False), separators=(",", ":"))


def _json(rows: pd.DataFrame | list[dict[str, Any]]) -> str:
    if isinstance(rows, pd.DataFrame):
        return rows.to_json(orient="records", double_precision=4)
    return json.dumps(rows, separators=(",", ":"))
