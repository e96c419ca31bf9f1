"""What tensorshare does to a job does not break it, and shows."""

import psutil
import pytest
from helpers import logged, process_of, python, rows, stepper, until

import tensorshare as ts

# Each wait has 4 s for something that needs 30 naps of 50 ms, and that is stopped along with the script.
WAITS = """import multiprocessing, os, queue, subprocess, sys, threading, time, torch
def work():
    for _ in range(30):
        time.sleep(0.05)
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        open("pause", "w")
        threads = [threading.Thread(target=wait) for wait in (on_queue, on_event, on_child)]
        for thread in threads:
            thread.start()
        work()
        for thread in threads:
            thread.join()
        return len(ended)
def later(then):
    threading.Thread(target=lambda: (work(), then())).start()
def on_queue():
    later(lambda: items.put(1)), items.get(timeout=4), ended.append(1)
def on_event():
    later(event.set), ended.extend([1] * event.wait(4))
def on_child():
    subprocess.run("for n in 1 2 3 4 5; do sleep 0.3; done", shell=True, timeout=4), ended.append(1)
items, event, ended = queue.Queue(), threading.Event(), []
print(int(next(iter(torch.utils.data.DataLoader(Slow(), num_workers=1, timeout=4)))))
began = time.monotonic()
assert not threading.Event().wait(0.3) and 0.29 < time.monotonic() - began < 4"""
TIMES_OUT = "trap 'exit 124' CONT; echo pid $$; while :; do sleep 0.05; done"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def paused_once(tmp_path, seconds):
    """A policy that pauses its job for this long, from when the file `pause` appears."""
    since = []

    def policy(view):
        [device] = view.devices
        since.extend([view.now] * (not since and (tmp_path / "pause").exists()))
        paused = bool(since) and view.now < since[0] + seconds
        plan = {job.id: ts.Placement(device.address) for job in view.waiting}
        return plan | {job.task.id: ts.Placement(device.address, paused) for job in device.jobs}

    return policy


def test_a_pause_runs_out_no_timeout_of_a_loader_a_queue_an_event_or_a_child(lab, tmp_path):
    run = lab.run(python(WAITS), paused_once(tmp_path, 5.5))
    frame = rows(run.wait())
    assert (frame.error.job, run.logs("job", 1)) == ("", "3")
    assert frame.paused_s.job > 4


def test_a_timeout_that_a_pause_does_run_out_is_explained(lab, tmp_path):
    run = lab.run(ts.Job(TIMES_OUT, "job"), paused_once(tmp_path, 3))
    job = process_of(run, "job")
    (tmp_path / "pause").touch()
    until(lambda: job.status() == psutil.STATUS_STOPPED)
    assert any("job had been paused for" in note and "timeout" in note for note in run.wait().notes)


def test_a_lone_jobs_pause_shows_in_its_slowdown(lab, tmp_path):
    run = lab.run(stepper("job", 100, busy=0), paused_once(tmp_path, 3))
    until(lambda: run.logs("job") and any((lab.path / "jobs/1/steps").iterdir()))
    (tmp_path / "pause").touch()
    row, clock = rows(run.wait()).loc["job"], logged(run, "job")
    took_s = clock["ended"] - clock["began"]
    assert row.slowdown == pytest.approx(took_s / (took_s - 3), rel=0.25)
    assert row.slowdown > 1.3
