"""From an empty notebook to the best setting and its export by clicking, in JupyterLab with no network."""

import csv
import os
import re

import pytest
from browser import CHROMIUM, notebook
from helpers import STEPPER, rows, until
from playwright.sync_api import expect

import tensorshare as ts

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium or Chrome on the PATH")
HOSTILE = "<img src=x onerror=console.error(1)>"
# The accuracy is the lr followed by the seed. With lr=8, the job goes on until there is a file named go.
TRAIN = """echo "epoch=1 loss=2 val_acc=0.1"
while [ $2 = 8 ] && [ ! -e go ]; do sleep 0.1; done
echo "epoch=2 loss=1.$2 val_acc=0.$2$4" """
CELLS = [
    "import tensorshare as ts\nts.widgets.Dashboard(ts.Lab('lab', 'cpu:0'))",
    "ts.widgets.Dashboard(ts.Lab('two', ['cpu:0', 'cpu:1']))",
    "import threading, time\ntime.sleep(2)\n"
    "print('samplers:', sum('DevicesPanel' in thread.name for thread in threading.enumerate()))",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "train.sh").write_text(TRAIN)
    return folder


@pytest.fixture(scope="module")
def book(folder):
    """The tests share one JupyterLab, and follow each other as a user's steps do."""
    expect.set_options(timeout=60_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSHARE_BOOKINGS", str(folder / "bookings"))
        with notebook(folder, CELLS, width=820) as opened:
            opened.make_widgets_late()
            yield opened
        for name in ("lab", "two"):
            for run in ts.Lab(folder / name, "cpu:0").runs():
                run.cancel()


def type_in(book, *texts):
    book.tab("Jobs")
    for at, text in enumerate(texts):
        book.page.locator(".jp-OutputArea textarea:visible").nth(at).fill(text)


def exported(book, path):
    book.button("Export CSV").click()
    book.text(path.name)
    with path.open(encoding="utf-8-sig") as file:
        return [(row["lr"], row["seed"], row["val_acc"]) for row in csv.DictReader(file)]


def test_a_sweep_leads_to_the_best_setting_and_its_export(book, folder):
    output = book.run_cell(0)
    type_in(book, "sh train.sh", "lr = 3, 7, 5\nseed = 1..2")
    book.text("sh train.sh --lr 3 --seed 2")
    book.box("Run name").fill(HOSTILE)
    book.button("Run").click()
    book.text(f"Run {HOSTILE}: 6 done")
    book.text("Best: lr=7, with val_acc 0.715 ± 0.0071")
    book.text("val_acc against the parameters")
    table = output.locator(".tensorshare-results")
    expect(table.locator("td:nth-child(2)")).to_have_text(["7", "5", "3"])
    table.get_by_role("button", name="lr").click()
    expect(table.locator("td:nth-child(2)")).to_have_text(["3", "5", "7"])
    table.locator("tbody tr").first.click()
    for text in ("Command: sh train.sh --lr 3 --seed 2", "Output folder: ", "val_acc=0.32", "Its curves"):
        book.text(text)
    book.box("Show").select_option("lr=3 seed=1")
    book.text("val_acc=0.31")
    output.locator("g.mark-symbol path[aria-label*='setting: lr=5']").click()
    book.text("Command: sh train.sh --lr 5 --seed 2")
    assert output.locator(".widget-tab-contents").evaluate("tab => tab.scrollWidth <= tab.clientWidth")

    stem = "tensorshare-run--img-src-x-onerror-console.error-1-"
    assert exported(book, folder / f"{stem}-results.csv")[:2] == [("7", "2", "0.72"), ("7", "1", "0.71")]
    book.button("Export report").click()
    book.text(f"{stem}.html")
    page = book.page.context.browser.new_page()
    page.set_content((folder / f"{stem}.html").read_text())
    for text in (f"Results of run {HOSTILE}", "Best: lr=7", "Curves", "val_acc against the parameters"):
        expect(page.get_by_text(text).first).to_be_visible()
    page.close()
    assert book.faults == []


def test_a_kernel_restart_in_mid_run_loses_nothing_and_queues_no_copy(book, folder):
    type_in(book, "sh train.sh", "lr = 4, 8\nseed = 1")
    book.box("Run name").fill("")
    book.button("Run").click()
    book.text("Run 2: 1 done, 1 running")
    book.restart_kernel()
    book.run_cell(0)
    book.text("Best so far: lr=4")
    type_in(book, "sh train.sh", "lr = 4, 8\nseed = 1")
    book.text("Run 2 is still going with these jobs")
    expect(book.button("Run")).to_be_disabled()
    type_in(book, "sh train.sh", "lr = 4, 8, 6\nseed = 1")
    book.text("1 will be added to run 2")
    book.button("Run").click()
    book.text("Best so far")
    (folder / "go").touch()
    book.text("Best: lr=8, with val_acc 0.81")
    assert exported(book, folder / "tensorshare-run-2-results.csv") == [(n, "1", f"0.{n}1") for n in "864"]
    assert [run.to_frame().attempt.sum() for run in ts.Lab(folder / "lab", "cpu:0").runs()] == [6, 3]
    book.box("Compare with").select_option(index=1)
    book.text("Best: run=2, lr=8")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPU cores")
def test_a_job_is_suspended_beside_a_running_one_and_resumed_and_moved(book, folder):
    book.faults.clear()  # JupyterLab complains of the widgets that a restart has taken.
    book.page.evaluate("() => { jupyterapp.shell.currentWidget.content.widgets[0].outputHidden = true }")
    output = book.run_cell(1)
    command = f"python {STEPPER} --steps 100000 --wait 0.05 --checkpoint 600"
    type_in(book, "\n".join(f"{command}  # name={n} steps=100000 workload=w max_slowdown=3" for n in "abc"))
    book.text("3 of 3 not profiled")
    book.run_cell(1)  # again, which must lose nothing that was typed, and leave no sampler
    book.button("Profile").click()
    expect(book.run_cell(2)).to_have_text("samplers: 2")  # so the button has not blocked the kernel
    book.text("Utilisation while profiled")
    book.tab("Plan")
    book.text(re.compile(r"3 jobs: about .*, against .* in turn"))
    book.button("Run").click()
    book.text("3 running")
    [run] = ts.Lab(folder / "two", "cpu:0").runs()
    name, *_ = until(lambda: [job.Index for job in rows(run).itertuples() if job.partners and job.steps_done])

    book.tab("Progress")
    book.box("Job").select_option(name)
    book.button("Suspend").click()
    book.text("1 suspended")
    book.text("2 running")
    book.button("Resume").click()
    book.text("3 running")
    until(lambda: rows(run).suspends_by[name] and rows(run).suspended_s[name])
    here = rows(run).device[name][:5]
    there = ({"cpu:0", "cpu:1"} - {here}).pop()
    expect(book.box("to")).to_have_value(there)
    book.button("Move").click()
    until(lambda: rows(run).device[name].startswith(there), 60)
    for words in ("phase: suspended", "phase: shared", f"device: {here}", f"device: {there}"):
        expect(
            output.locator(f"path[aria-label*='name: {name};'][aria-label*='{words}']").first
        ).to_be_attached()
    book.button("Cancel all").click()
    book.button("Press again to cancel all").click()
    book.text("3 cancelled")
    assert book.faults == []
