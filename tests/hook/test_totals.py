"""A job's total of steps is read from its progress bars. test_real_scripts.py covers the frameworks."""

import json
import os
import shlex
import subprocess
import sys
import time

import pytest
from helpers import TESTS, until
from hooked import job_folder, start

import tensorshare as ts
from tensorshare.core.queue import Task
from tensorshare.hook._tensorshare_files import REPORT, TOTAL, TOTAL_AT
from tensorshare.runtime.hardware.cpu import CpuDevice, visible_cores
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.launch import prepare
from tensorshare.runtime.keeper.process import JobProcess

# For each loop in scripts/bars.py, this has each total that is reported, and for how many steps in a row.
TOTALS = {
    "plain": [[None, 1], [20, 19]],
    "disabled": [[None, 1], [20, 19]],
    "accumulated": [[None, 2], [6, 4]],
    "epochs": [[None, 5], [20, 15]],
    "nested": [[None, 1], [20, 19]],
    "by_hand": [[None, 1], [20, 19]],
    "updated_first": [[None, 2], [20, 18]],
    "in_samples": [[None, 1], [20, 19]],
    "resumed": [[None, 1], [20, 19]],
    "warmed_up": [[None, 2], [20, 18]],
    "among_other_bars": [[None, 1], [20, 19]],
    "only_validation": [[None, 20]],
    "a_bar_for_each_epoch": [[None, 40]],
    "two_phases": [[None, 1], [20, 19], [None, 20]],
    "repeated_within": [[None, 10], [20, 10]],
    "unsized": [[None, 40]],
    "unreadable": [[None, 20]],
}


def test_totals_are_read_from_bars(tmp_path):
    folder, command = job_folder(tmp_path), [sys.executable, TESTS / "scripts/bars.py", *TOTALS]
    output, _ = start(command, folder, stdout=subprocess.PIPE).communicate()
    assert dict(map(json.loads, output.splitlines())) == TOTALS
    assert not folder.remarks.exists()


def test_any_rank_may_give_the_total_and_a_woken_job_counts_from_its_segment(tmp_path):
    folder = JobFolder(tmp_path)
    folder.steps.mkdir()
    for rank, pid in enumerate((os.getpid(), os.getppid())):
        (folder.steps / str(pid)).write_bytes(REPORT.pack(30, 1 + rank, 9, False, 0, rank, 2, -1))
    job = JobProcess(folder)
    assert job.poll(10, False).total_steps is None
    with (folder.steps / str(os.getppid())).open("r+b") as report:
        os.pwrite(report.fileno(), TOTAL.pack(100), TOTAL_AT)
    assert job.poll(10, False).total_steps == 100
    folder.woken.write_text("[20, 5]")
    assert job.poll(10, False).total_steps == 80


@pytest.mark.parametrize(("first", "total"), [("range", 103), ("trange", None)])
def test_a_device_reports_the_total_of_the_whole_command(tmp_path, first, total):
    def script(loop):
        code = f"import time, tensorshare as ts; from tqdm import trange\nfor n in {loop}"
        return shlex.join([sys.executable, "-c", code])

    line = script(f"{first}(3): ts.step(); time.sleep(0.1)") + " && "
    line += script("trange(100): ts.step(); time.sleep(0.1 if n < 2 else 600)")
    JobFolder.of(tmp_path, 1).prepare(prepare(ts.Job(line), dry_run=False))
    device = CpuDevice(visible_cores()[0], tmp_path)
    device.start(Task(1, "", "", 1.0, None, (), ""), time.monotonic())
    try:
        until(lambda: device.poll(time.monotonic()).jobs[1].steps == 6)
        assert device.poll(time.monotonic()).jobs[1].total_steps == total
    finally:
        device.stop(1, time.monotonic())
        until(lambda: not device.poll(time.monotonic()).jobs)
