"""What a newcomer sees in real JupyterLab: during Run All, on a second look, and with no kernel."""

import re
import subprocess
import sys

import pytest
from browser import CHROMIUM, notebook
from helpers import STEPPER, TESTS, until
from playwright.sync_api import expect

from tensorshare.cli import main

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium or Chrome on the PATH")
SET_UP = f"""import os, sys, time
sys.path.append({str(TESTS)!r})
import pandas as pd
import tensorshare as ts
from helpers import profiled
lab = ts.Lab("lab", "cpu:0")
shares = {{"light": (0.2, 3000), "short": (0.7, 300), "heavy": (0.95, 9000), "endless": (0.5, None)}}
jobs = [profiled(lab, name, busy, steps=steps) for name, (busy, steps) in shares.items()]"""
RUN_ALL = f"""command = [sys.executable, {str(STEPPER)!r}, "--steps", 10**6]
run = lab.run([ts.Job(command, f"job {{n}}", workload="key of light") for n in range(8)])
while not os.path.exists("go"):
    time.sleep(0.1)
run.cancel();"""
CELLS = [
    SET_UP,
    "ts.widgets.Dashboard(lab, jobs)",
    RUN_ALL,
    "ts.widgets.SimulatorPanel()",
    "ts.widgets.PackingPanel(pd.DataFrame({'GPU 0': [10, 60] * 9, 'GPU 1': [60, 10] * 9}))",
    "ts.widgets.show(ts.widgets.run_timeline(run.status()))",
    "ts.widgets.GradientsPanel()",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("course") / "copy"
    assert main(["lessons", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def book(folder):
    """The tests share one JupyterLab, and follow each other as a reader's steps do."""
    expect.set_options(timeout=60_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSHARE_BOOKINGS", str(folder.parent / "bookings"))
        with notebook(folder, CELLS) as opened:
            opened.make_widgets_late()
            opened.run_cell(0)
            opened.run_cell(1)
            yield opened
    cancel = ["cancel", "--all", "--lab", folder / "lab", "--devices", "cpu:0"]
    subprocess.run([sys.executable, "-m", "tensorshare", *cancel], check=True)


def words(book, text):
    return book.page.locator(".jp-OutputArea svg text:visible").get_by_text(text, exact=True)


def test_the_heatmap_says_why_and_keeps_its_slider_when_the_theme_changes(book):
    book.text("All are profiled")
    book.tab("Heatmap")
    for text in ("yes", "no", "by pausing"):
        expect(words(book, text).first).to_be_visible()
    book.page.locator(".vega-bind input:visible").fill("1")
    expect(words(book, "yes")).to_have_count(0)
    book.page.locator("g.mark-rect path[aria-label]:visible").first.click()
    book.text("what drove it")
    expect(book.page.locator(".jp-OutputArea").nth(1)).not_to_contain_text("_pct")
    title = book.text("May these two jobs share")
    light = title.get_attribute("fill")
    book.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(title).not_to_have_attribute("fill", light)
    expect(words(book, "yes")).to_have_count(0)
    expect(book.page.locator(".vega-bind input:visible")).to_have_value("1")


def test_the_run_tab_follows_a_run_while_the_kernel_is_busy(book, folder):
    book.run_cell(2)
    try:
        until((folder / "lab/jobs").exists, 60)
        expect(book.page.get_by_text("fills in once the kernel is free").first).to_be_attached()
        book.tab("Progress")
        expect(book.page.locator("tr:visible", has_text="running").first).to_be_visible()
        book.text("How many jobs at once?")
        book.page.locator(".vega-bind input:visible").fill("3")
        book.text(re.compile(r"At a limit of 3, (at least )?\d jobs? should fit"))
        book.text(re.compile(r"\d+% less time than at the run's limit of 1.3"))
    finally:
        (folder / "go").touch()
    book.text("8 cancelled")
    expect(book.page.locator(".vega-bind input:visible")).to_have_value("3")


def test_the_simulator_and_packing_use_the_words_on_the_screen(book, folder):
    (folder / "jobs.csv").write_text("arrival_s,duration_s,max_slowdown\n0,60,1.1\n5,60,1.1\n")
    output = book.run_cell(3)
    output.get_by_label("Trace").select_option("a CSV file")
    output.get_by_label("Path").fill("jobs.csv")
    output.get_by_label("Measured at the start").select_option("nothing")
    for box, bad, good, error in (
        ("GPUs", "0", "1", "The number of GPUs must"),
        ("Limit", "0", "3", "The limit must"),
    ):
        for value in (bad, good):
            output.get_by_label(box, exact=True).fill(value)
            output.get_by_label(box, exact=True).press("Tab")
            if value == bad:
                book.button("Compare").click()
                book.text(error)
    book.button("Compare").click()
    book.text("limit 1.1 from the trace's own column")
    book.run_cell(4)
    book.text("Shared device 0")
    book.text("They cost $2,500")


def test_the_gradients_panel_follows_its_sliders(book):
    output = book.run_cell(6)
    expect(output.get_by_text(re.compile("Modelled, DDP: 26[23] ms a step"))).to_be_visible()
    output.get_by_role("slider").first.press("End")
    expect(output.get_by_text(re.compile("Modelled, DDP: 15[23] ms a step"))).to_be_visible()


def test_a_saved_notebook_and_its_export_show_pictures_with_no_kernel(book, folder):
    page = book.page
    book.run_cell(5).locator("svg.marks").wait_for()
    pictures = [page.locator(".jp-Cell").nth(at).locator(".jp-OutputArea img") for at in (1, 3, 4, 5)]
    for picture in pictures:
        expect(picture).to_be_attached()
        expect(picture).to_be_hidden()
    assert book.faults == []
    assert book.late_widgets
    export = page.context.browser.new_page()
    export.route("**", lambda route: route.abort())
    export.set_content(book.export())
    assert export.locator(".jp-OutputArea img:visible").count() == 5
    shown = "".join(export.locator(".jp-OutputArea").all_inner_texts())
    assert "8 cancelled" in shown
    assert not re.search(r"<\w|base64|display: none|Loading widget", shown)
    export.close()

    page.reload()  # From here on, JupyterLab ignores the kernel's updates to these outputs.
    book.tab("Jobs")
    words = page.locator(".jp-Cell").nth(1).locator(".jp-RenderedHTML:has(> [class^=still-])")
    expect(words).to_contain_text("All are profiled")
    book.save()
    page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.shutdown() }")
    page.reload()
    missing = page.get_by_text(re.compile("model not found|Loading widget"))
    expect(missing.first).to_be_attached()
    for picture in pictures[1:]:
        expect(picture).to_be_visible()
    book.text("All are profiled")
    expect(missing.filter(visible=True)).to_have_count(0)


def test_the_lessons_picture_and_links_work_in_a_copy(book, folder):
    book.command(
        "docmanager:open", path="notebooks/01-quickstart.ipynb", kernelPreference={"shouldStart": False}
    )
    picture = book.page.get_by_alt_text("The dashboard's heatmap")
    until(lambda: picture.evaluate("image => image.naturalWidth") > 500, 60)
    book.page.locator("a[href*='docs/']:visible").last.click()
    expect(book.page.locator(".jp-MarkdownViewer h1")).to_be_visible()
    assert main(["lessons", str(folder)]) == 2
