"""What the charts have in common."""

import json

import altair as alt
import pandas as pd

BLUE, ORANGE, GREY = "#2166ac", "#e66101", "#d0d0d0"


def data(frame: pd.DataFrame) -> alt.InlineData:
    """Inline values, to which Altair's limit of 5,000 rows does not apply."""
    return alt.InlineData(values=json.loads(frame.to_json(orient="records")))


def message(text: str) -> alt.LayerChart:
    words = alt.Chart(alt.InlineData(values=[{"text": text}])).mark_text().encode(text="text:N")
    return alt.LayerChart(layer=[words], width=380, height=30, view=alt.ViewBackground(stroke=None))
