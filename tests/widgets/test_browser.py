"""From pasted commands to a report by clicking, in real JupyterLab with no network."""

import csv
import re

import pytest
from browser import CHROMIUM, notebook
from helpers import STEPPER, rows, until
from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=console.error(1)>"
COMMANDS = f"""python {STEPPER} --steps 400  # name=a steps=400
python {STEPPER} --steps 400 --wait 0.025  # name='{HOSTILE}' steps=400
python {STEPPER} --steps 100000  # name=long steps=100000"""
CELLS = [
    "import tensorshare as ts\nts.widgets.Dashboard(ts.Lab('lab', 'cpu:0', max_jobs_per_device=2))",
    "import threading, time\ntime.sleep(2)\n"
    "print('samplers:', sum('DevicesPanel' in thread.name for thread in threading.enumerate()))",
]


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium or Chrome on the PATH")
def test_the_dashboard_takes_commands_to_a_report(lab, tmp_path):
    expect.set_options(timeout=60_000)
    with notebook(tmp_path, CELLS) as book:
        page, output = book.page, book.run_cell(0)
        output.locator("textarea").fill(COMMANDS)
        book.button("Add jobs").click()
        book.text("3 of 3 not profiled")
        book.run_cell(0)  # again, which must lose no job and leave no sampler
        book.text("3 of 3 not profiled")
        book.button("Profile").click()
        book.text("of 3 done. Profiling")
        expect(book.run_cell(1)).to_have_text("samplers: 1")  # so the button has not blocked the kernel
        book.text("Utilisation while profiled")

        book.tab("2 Heatmap")
        slider = output.locator(".vega-bind input")
        slider.fill("1")
        book.text("0 of 3 pairs pass")
        slider.fill("3")
        book.text("3 of 3 pairs pass")
        output.locator("g.mark-rect path[aria-label]:visible").first.click()
        book.text(f"a beside {HOSTILE}: ")
        expect(book.button("Measure this pair now")).to_be_visible()
        book.button("Give every job the slider's limit").click()

        book.tab("3 Plan")
        book.button("Pin").click()
        book.text("pinned; ")
        book.text("one per GPU")
        book.button("Run").click()
        expect(output.locator("tr:visible", has_text="running").first).to_contain_text(
            re.compile(r"\d of 400")
        )
        book.text("Jobs on each device")
        expect(book.run_cell(1)).to_have_text("samplers: 1")  # and nothing of the live panel's
        output.get_by_label("Job", exact=True).select_option("long")
        book.button("Cancel job").click()
        book.text("2 done, 1 cancelled")
        book.text("Predicted against actual slowdown")
        book.button("Export HTML report").click()
        book.text(".html")
        book.button("Export CSV").click()
        book.text(".csv")

        title = book.text("Jobs on each device")
        light = title.get_attribute("fill")
        book.command("apputils:change-theme", theme="JupyterLab Dark")
        expect(title).not_to_have_attribute("fill", light)
        book.tab("Devices")
        book.text("other programs")

        page.goto("about:blank")
        page.set_content(next(tmp_path.glob("*.html")).read_text())
        expect(page.locator("body")).to_contain_text("2 done, 1 cancelled")
        expect(page.locator("td", has_text=HOSTILE).first).to_be_visible()
        assert page.locator("svg").count() == 3
        assert book.faults == []

    with next(tmp_path.glob("*.csv")).open(encoding="utf-8-sig") as file:
        states = [(row["name"], row["state"], row["max_slowdown"]) for row in csv.DictReader(file)]
    assert states == [("a", "done", "3.0"), (HOSTILE, "done", "3.0"), ("long", "cancelled", "3.0")]
    assert rows(until(lab.runs)[0]).partners["a"][0] == HOSTILE
