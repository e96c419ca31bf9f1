"""What a saved notebook keeps of panels, charts and progress bars, and what its HTML export shows."""

import base64
import io
import json
import re
import sys
from types import SimpleNamespace

import altair as alt
import ipywidgets
import nbclient
import nbconvert
import nbformat
import pytest
from bs4 import BeautifulSoup
from helpers import until
from PIL import Image
from refresh_notebooks import tidied

from tensorshare.core.progress import reporting
from tensorshare.widgets import drawing, markup, stills
from tensorshare.widgets import panel as panels
from tensorshare.widgets.activity import Activity
from tensorshare.widgets.pictures import GAP_PX, png_of
from tensorshare.widgets.view import Charts

HOSTILE = "<img src=x>"
CELLS = [
    f"""import tensorshare as ts
from tensorshare.core import progress
command = "until [ -e go ]; do sleep 0.05; done"
run = ts.Lab("lab", "cpu:0").run(ts.Job(command, {HOSTILE!r}))
ts.widgets.RunPanel(run)""",
    """progress.QUIET_S = 0
with progress.reporting(True) as tell:
    tell(0, 4, "Profiling")
open("go", "w").close()
report = run.wait()""",
    "ts.widgets.show(ts.widgets.run_timeline(report))",
]


def test_jupyterlabs_sanitising_export_shows_the_ended_run_and_its_charts(lab, tmp_path):
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    nbclient.execute(book, cwd=str(tmp_path), store_widget_state=False)
    saved = json.dumps([cell.outputs for cell in book.cells])
    assert not re.search("Profiling|1 running|1 queued|data:image", saved)
    assert [saved.count("image/png"), saved.count("widget-view")] == [2, 2]
    assert len(saved) < 40_000

    export = BeautifulSoup(
        nbconvert.HTMLExporter(sanitize_html=True).from_notebook_node(book)[0], "html.parser"
    )
    pictures = [opened(image["src"].partition(",")[2]) for image in export.select(".jp-OutputArea img")]
    assert [picture.width > 500 for picture in pictures] == [True, True]
    for rules in export.select(".lm-Widget.lm-mod-hidden"):
        rules.decompose()
    words = " ".join(output.get_text(" ") for output in export.select(".jp-OutputArea"))
    assert "1 done" in words
    assert set(re.findall("<.*?>", words)) == {HOSTILE}

    stored = [[sorted(output.data) for output in tidied(cell.outputs)] for cell in book.cells]
    picture = ["image/png", "text/plain"]
    assert stored == [[["text/html", "text/plain"], picture], [], [picture]]


def opened(png):
    return Image.open(io.BytesIO(base64.b64decode(png)))


@pytest.fixture
def outputs(monkeypatch):
    """Stands in for a notebook in JupyterLab, and lists each output and each update of one."""
    sent = []
    request = {"metadata": {"cellId": "cell"}, "header": {"msg_id": "execution"}}
    shell = SimpleNamespace(kernel=None, parent_header=request)
    for module in (stills, panels, sys.modules["IPython"]):
        monkeypatch.setattr(module, "get_ipython", lambda: shell)
    for name in ("tensorshare.widgets.stills.display", "IPython.display.display"):
        monkeypatch.setattr(name, lambda data, **_: sent.append(data))
    monkeypatch.setattr(stills, "SETTLE_S", 0.01)
    monkeypatch.setattr(stills, "LIVE_SETTLE_S", 0.01)
    monkeypatch.setattr(stills, "REST", 10**9)
    yield sent
    for panel in list(panels._open):
        panel.close()


def latest(outputs, kind):
    return next((output[kind] for output in reversed(outputs) if kind in output), "")


class Counter(panels.Panel):
    """A live panel whose work ends at a count of 9. It refreshes only when asked."""

    _live = True

    def __init__(self):
        super().__init__("count")
        self.count, self.words, self.charts = 0, ipywidgets.HTML(), Charts()
        self._lay_out([self.words, self.charts])
        self._still.display()

    def _outcome(self):
        return "ended" if self.count == 9 else None

    def _refresh(self):
        self.charts.draw(drawing.message(f"count {self.count}"))
        self.words.value = markup.words(f"count {self.count}")

    def is_drawn(self, outputs):
        return self.charts.view.specs and latest(outputs, "image/png") == png_of(self.charts.view.specs)


@pytest.fixture
def counter(outputs):
    counter = Counter()
    until(lambda: counter._is_filled and counter.is_drawn(outputs))
    return counter


def test_a_live_panels_words_are_kept_fresh_while_its_charts_rest(counter, outputs):
    counter.count = 1
    counter._request()
    until(lambda: "count 1" in latest(outputs, "text/html"))
    counter._still.renew(may_rest=True)
    assert not counter.is_drawn(outputs)
    counter._still._rests_until = 0
    until(lambda: counter.is_drawn(outputs))


def test_the_end_is_in_the_still_before_it_is_on_the_screen(counter, outputs, monkeypatch):
    seen = []

    def on_screen(message, buffers=None):
        seen.append(("count 9" in latest(outputs, "text/html"), counter.is_drawn(outputs)))

    monkeypatch.setattr(counter.words, "_send", on_screen)
    counter.count = 9
    counter._request()
    assert until(lambda: seen) == [(True, True)]


def test_the_end_is_in_the_still_before_a_cell_ends(counter, outputs):
    counter.count = 9
    panels._after_cell(None)
    assert "count 9" in latest(outputs, "text/html")
    assert counter.is_drawn(outputs)


def test_a_still_follows_what_is_on_show_and_never_has_a_progress_bar(outputs):
    first, second, activity = ipywidgets.HTML("first"), ipywidgets.HTML("second"), Activity()
    panels.set_visible(second, False)
    tabs = ipywidgets.Tab([first, ipywidgets.VBox([activity, second])], titles=["One", "Two"])
    (still := stills.Still(tabs, caption="")).display()

    def sees(text):
        until(lambda: re.sub("(?s)<style>.*</style>|<.*?>", "", latest(outputs, "text/html")) == text)

    sees("Onefirst")
    with activity.running(ipywidgets.Button(), "") as tell:
        tell(0, 3, "Profiling")
        tabs.selected_index = 1
        sees("Two")
        panels.set_visible(second, True)
        sees("Twosecond")
    tabs.close()
    assert still._relay.comm is None


def test_a_still_has_the_slider_where_it_was_left_and_says_when_it_cannot_draw(outputs):
    def chart(limit):
        text = alt.Chart(alt.InlineData(values=[{}])).mark_text(text=alt.expr("limit"))
        return text.add_params(drawing.limit_slider(limit)).properties(width=40, height=20)

    (charts := Charts()).draw(chart(2))
    at_two = png_of(charts.view.specs)
    charts.draw(chart(1.3))
    stills.Still(charts).display()
    assert until(lambda: latest(outputs, "image/png")) != at_two
    charts.view.limit = 2
    until(lambda: latest(outputs, "image/png") == at_two)
    charts.view.specs = ['{"mark": "no such mark"}']
    until(lambda: "No picture could be drawn" in latest(outputs, "text/html"))
    assert outputs[-2] == {"text/plain": ""}


def test_charts_fill_the_picture_row_by_row():
    spec = drawing.message("words").to_json()
    width, height = opened(png_of([spec])).size
    assert opened(png_of([spec] * 3)).size == (2 * width + GAP_PX, 2 * height + GAP_PX)


def test_a_notebooks_bar_has_the_length_of_each_stage_and_is_gone_at_the_end(outputs, monkeypatch):
    monkeypatch.setattr("tensorshare.core.progress.QUIET_S", 0)
    with reporting(True) as tell:
        for total in (3, 3, 7):
            tell(1, total, "working")
    assert list(dict.fromkeys(re.findall(r"\d/(\d)", str(outputs)))) == ["3", "7"]
    assert outputs[-1] == {"text/plain": ""}
