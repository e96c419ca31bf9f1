"""The timeline and the table tell one story."""

import re
from collections import Counter
from itertools import pairwise

import pytest

import tensorshare as ts
from tensorshare.api.results.report import Entry, Report
from tensorshare.core.history import History
from tensorshare.core.records import DeviceInfo, Status
from tensorshare.widgets.job_table import job_table, progress_of

DEVICES = [DeviceInfo(f"cuda:{n}", f"GPU-{n}", "made-up") for n in range(2)]
FIRST = Status("done", "GPU-0", partners=("job",), queued_s=0.0, wait_s=0.0, run_s=50.0)
BESIDE = {"state": "done", "device": "GPU-0", "partners": ("first",), "queued_s": 2.0}
MOVED = {"device": "GPU-1", "suspensions": 1, "segments": [("GPU-0", 2, 20), ("GPU-1", 30, 62)]}


def report_of(**statuses):
    history = History(1, [[10, 1.1, 0], [20, 1.1, 3], [30, 1.1, 4]])
    entries = [Entry(name, 1.3, None, 1, 0.0, None, each, lambda: history) for name, each in statuses.items()]
    return Report("tensorshare", DEVICES, entries, [], {})


@pytest.mark.parametrize(
    ("status", "seconds"),
    [
        ({"wait_s": 29.0, "run_s": 31.0}, {"waiting": 29, "shared": 21, "alone": 10}),  # held at its launch
        (
            {"wait_s": 29.0, "run_s": 11.0, "put_back_s": 27.0, "put_backs": [(8, 35)]},
            {"waiting": 2, "put back": 27, "shared": 11},
        ),
        ({"wait_s": 2.0, "run_s": 38.0, "paused_s": 6.0}, {"waiting": 2, "paused": 6, "shared": 32}),
        (
            {"wait_s": 2.0, "run_s": 60.0, "suspended_s": 13.0, **MOVED},
            {"waiting": 2, "shared": 18, "suspended": 13, "alone": 29},
        ),
    ],
)
def test_the_bars_add_up_to_the_table(status, seconds):
    report = report_of(first=FIRST, job=Status(**BESIDE | status))
    bars = [bar for bar in ts.widgets.run_timeline(report).datasets["bars"] if bar["name"] == "job"]
    totals = Counter()
    for bar in bars:
        totals[bar["phase"]] += bar["end"] - bar["start"]
    assert totals == seconds
    assert all(before["end"] == after["start"] for before, after in pairwise(bars))
    table = job_table(report, report.to_frame()[1:], report.services())
    header, cells = (re.findall(r">([^<>]+)</", row) for row in table.split("</tr>")[:2])
    lost = {phase: f"{s} s" for phase, s in seconds.items() if phase not in ("alone", "shared")}
    assert lost.items() <= dict(zip(header, cells, strict=True)).items()


def test_jobs_that_show_no_steps_get_a_time_left_from_those_that_are_done():
    running = Status("running", "GPU-0", queued_s=50.0, wait_s=50.0, run_s=20.0)
    report = report_of(first=FIRST, second=running, third=Status())
    assert "About 1 min 20 s left, going by" in progress_of("Run 1", report, report.to_frame())
    assert report._lost_s("third")["waiting"] == 70
