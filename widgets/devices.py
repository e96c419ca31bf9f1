"""The panel that shows who is using each device."""

from collections import deque
from typing import Any

import ipywidgets
import pandas as pd
from markupsafe import Markup

from tensorshare.api.lab import Lab
from tensorshare.widgets import markup
from tensorshare.widgets.drawing import thinned
from tensorshare.widgets.lab_charts import OWNERS, USAGE_FIGURES, device_usage
from tensorshare.widgets.panel import Panel, checked, labelled
from tensorshare.widgets.view import Charts

READ_S, REST_S = 0.8, 0.2
RECENT_S = 300
_FOLD_EVERY, _MOST_KEPT = 60, 600  # Both count the readings of each device.
_SPANS = ["the last 5 minutes", "all since the panel opened"]


class DevicesPanel(Panel):
    """A live view of each device's utilisation and memory, split between the lab's jobs and other programs.

    Example:
        >>> ts.widgets.DevicesPanel(ts.Lab())
    """

    _live = _works_hidden = True

    def __init__(self, lab: Lab) -> None:
        self._lab = checked(lab)
        super().__init__(lab.path)
        self._latest: deque[pd.DataFrame] = deque()
        self._recent = self._all = pd.DataFrame()
        self._now, self._charts = ipywidgets.HTML(markup.words("Reading the devices…")), Charts()
        self._span = ipywidgets.Dropdown(options=_SPANS, **labelled("Show"))
        self._span.observe(self._request, "value")
        self._lay_out([], [self._now, self._span, self._charts])

    def _refresh(self) -> float:
        usage = self._lab.usage(READ_S).to_frame()
        self._keep(usage)
        if self._shown:
            rows = list(usage.itertuples())
            notes = [
                markup.words(f"{', '.join(same.device)}: {note!s}.")
                for note, same in usage.groupby("note")
                if note
            ]
            self._now.value = Markup().join(
                [markup.table(["device", "utilisation", "memory", "our jobs"], map(_cells, rows)), *notes]
            )
            series = self._recent if self._span.value == _SPANS[0] else self._all
            self._charts.draw(device_usage(pd.concat([series, *self._latest])))
        return REST_S

    def _keep(self, usage: pd.DataFrame) -> None:
        """Store a reading, and now and then fold the latest readings into the two bounded histories."""
        self._latest.append(usage[["device", "kind", "at", *USAGE_FIGURES]])
        if len(self._latest) >= _FOLD_EVERY:
            recent = pd.concat([self._recent, *self._latest])
            self._recent = recent[recent["at"] > recent["at"].max() - RECENT_S]
            self._all = thinned(pd.concat([self._all, *self._latest]), ["device", "kind"], "at", _MOST_KEPT)
            self._latest.clear()


def _cells(device: Any) -> list[object]:
    total_mib = device.total_memory_mib
    memory = f"{device.memory_mib / 1024:,.1f} of {total_mib / 1024:,.1f} GiB"
    return [
        f"{device.device}, {device.kind}",
        _bar(
            device.busy_share,
            device.our_busy_share,
            f"{device.busy_share:.0%}",
            f"{device.our_busy_share:.0%}",
        ),
        _bar(
            device.memory_mib / total_mib,
            device.our_memory_mib / total_mib,
            memory,
            f"{device.our_memory_mib / 1024:,.1f}",
        ),
        markup.counted(len(device.jobs)) if device.jobs[1:] else "".join(device.jobs) or "none",
    ]


def _bar(used: float, ours: float, used_text: str, our_text: str) -> object:
    our_colour, other_colour, unknown_colour = OWNERS.values()
    if pd.isna(used):
        return "unknown"
    if pd.isna(ours):
        return markup.bar([(used, unknown_colour)], used_text)
    return markup.bar([(ours, our_colour), (used - ours, other_colour)], f"{used_text}, ours {our_text}")
