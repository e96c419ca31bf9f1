"""A dead supervisor never leaves a job paused, and the next one carries on."""

import os
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from helpers import TESTS, alive, process_of, rows, stepper, supervisor_of, until

import tensorshare as ts
from tensorshare.core.files import try_lock
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.reports import StepReports
from tensorshare.runtime.store import Store


def often_paused(lab, **flags):
    """By a policy, since whether the guard would pause a job depends on the machine's load."""

    def policy(view):
        [device] = view.devices
        plan = {job.id: ts.Placement(device.address) for job in view.waiting}
        return plan | {job.task.id: ts.Placement(device.address, view.now % 3 > 1) for job in device.jobs}

    return lab.run(stepper("paused", 10**5, **flags), policy)


def kill_supervisor_when(lab, condition):
    """Stop it first, so that it cannot undo the condition between the check and the kill."""
    while True:
        until(condition, 60)
        supervisor = supervisor_of(lab)
        supervisor.suspend()
        time.sleep(0.15)
        if condition():
            return supervisor.kill()
        supervisor.resume()


def test_a_job_asleep_in_the_hook_wakes_when_the_supervisor_dies(lab):
    run = often_paused(lab)
    reports = StepReports(JobFolder.of(lab.path, 1).steps)
    kill_supervisor_when(lab, lambda: reports.read(False).standing_still)
    steps = reports.read(False).steps
    until(lambda: reports.read(False).steps > steps + 5)
    assert rows(run).state.tolist() == ["running"]


def test_a_job_stopped_by_signal_continues_when_the_supervisor_dies(lab):
    job = process_of(often_paused(lab, start_up=600), "paused")
    kill_supervisor_when(lab, lambda: job.status() == psutil.STATUS_STOPPED)
    until(lambda: job.status() == psutil.STATUS_RUNNING)


def test_a_new_supervisor_learns_exit_codes_and_starts_nothing_twice(open_lab, tmp_path):
    lab, tally = open_lab(), tmp_path / "tally"
    jobs = [
        stepper("ends", 60, crash_at=50, tally=tally),
        stepper("goes on", 250, tally=tally),
        stepper("queued", 5, tally=tally),
    ]
    run = lab.run(jobs, "blind")
    ending, _ = process_of(run, "ends"), process_of(run, "goes on")
    supervisor_of(lab).kill()
    until(lambda: not alive(ending))
    frame = rows(open_lab().runs()[-1].wait())
    assert frame.exit_code.tolist() == [1, 0, 0]
    assert frame.steps_done.tolist() == [50, 250, 5]
    assert len(tally.read_text().split()) == 3


def test_a_supervisor_that_cannot_start_is_an_error_and_loses_no_job(lab, tmp_path, monkeypatch):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "psutil.py").write_text("raise ImportError('a broken install')")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "broken")
        run = lab.run(stepper("job", 1))
        with pytest.raises(ts.TensorShareError, match=r"(?s)supervisor keeps stopping.*a broken install"):
            run.wait()
    assert rows(run.wait()).state.job == "done"


def test_a_dry_run_is_still_stopped_if_its_supervisor_dies(lab):
    with ThreadPoolExecutor(1) as pool:
        profiles = pool.submit(lab.profile, stepper("job", 3000), seconds=2)
        until(lambda: StepReports(JobFolder.of(lab.path, 1).steps).read(False).steps > 20)
        supervisor_of(lab).kill()
        assert 50 < rows(profiles.result()).steps.job < 1000


def test_the_folders_of_a_deleted_store_are_kept_and_not_taken_for_new_jobs(lab):
    lab.run(ts.Job("echo old", "job")).wait()
    supervisor = supervisor_of(lab)
    until(lambda: not alive(supervisor))
    for file in lab.path.glob("lab.sqlite*"):
        file.unlink()
    run = ts.Lab(lab.path, ["cpu:0"]).run(ts.Job("echo new", "job"))
    run.wait()
    assert run.logs("job") == "new"
    assert {log.read_text() for log in lab.path.glob("jobs/*/output.log")} == {"old\n", "new\n"}


def test_the_queue_goes_on_with_no_supervisor_and_no_notebook(lab, tmp_path):
    run = lab.run([stepper("first", 50), ts.Job(["touch", tmp_path / "ran"])], "dedicated")
    process_of(run, "first")
    supervisor_of(lab).kill()
    until((tmp_path / "ran").exists)


def test_after_a_reboot_jobs_are_marked_interrupted_and_restartable_ones_start_again(lab, tmp_path):
    jobs = [
        stepper("plain", 10**5),
        replace(stepper("again", 10**5, tally=tmp_path / "tally"), restartable=True),
    ]
    run = lab.run(jobs, "blind")
    processes = [process_of(run, job.name) for job in jobs]
    until(lambda: rows(run).steps_done.all())
    everything = [supervisor_of(lab), *(process.parent() for process in processes), *processes]
    for process in everything:
        process.kill()
    until(lambda: not any(map(alive, everything)))
    until(lambda: len((tmp_path / "tally").read_text().split()) == 2 or run.finished)
    frame = rows(run)
    assert (frame.state.plain, frame.attempt.again) == ("interrupted", 2)
    assert frame.steps_done.plain > 0
    assert "the machine restarted" in frame.error.plain


def test_a_job_that_a_dying_supervisor_only_meant_to_start_is_not_lost(lab):
    lock = try_lock(lab.path / "supervisor.lock")
    run = lab.run(ts.Job("true", "job"))
    (lab.path / "jobs/1/device").write_text(lab._devices[0].address)
    os.close(lock)
    assert rows(run.wait()).state.job == "done"


def test_a_long_write_by_a_client_does_not_stall_the_supervisor(lab, tmp_path):
    run = lab.run([stepper("first", 30), ts.Job(["touch", tmp_path / "ran"])], "dedicated")
    process_of(run, "first")
    with Store(lab.path).transaction():
        until((tmp_path / "ran").exists)
    assert rows(run.wait()).state.tolist() == ["done", "done"]


FULL_DISK = """if True:
    import contextlib, os, pathlib, subprocess, sys, time, tensorshare as ts
    def fill():
        with contextlib.suppress(OSError), open("ballast", "ab", buffering=0) as file:
            while file.write(b"x" * 4096):
                pass
    def status():
        return subprocess.run([sys.executable, "-m", "tensorshare", "status", "--lab", "lab"]).returncode
    lab = ts.Lab("lab", "cpu:0")
    run = lab.run([ts.Job("sleep 1.5; exit 7", "a"), ts.Job("true", "b")], "dedicated")
    while not os.path.exists("lab/jobs/1/began"):
        time.sleep(0.05)
    fill()
    try:
        lab.run(ts.sweep("true", {"n": range(50)}))
    except ts.TensorShareError as error:
        print(error)
    time.sleep(3)
    print("status:", status(), "started:", os.path.exists("lab/jobs/2/began"))
    os.remove("ballast")
    print([row[1:3] for row in run.wait().cells()[1]], len(lab.runs()), lab._store.faults())
    time.sleep(2)
    subprocess.run(["cp", "-r", "lab", "copy"], check=True)
    fill()
    print("reopened:", len(ts.Lab("copy").runs()))
"""


def test_a_full_disk_is_a_clear_error_and_loses_no_job(tmp_path):
    small_disk = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=12m disk "$0" && cd "$0" && exec "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    output = subprocess.check_output([*small_disk, sys.executable, "-c", FULL_DISK], text=True)
    assert "its disk is full" in output
    assert "status: 0 started: False\n[['failed', 7], ['done', 0]] 1 []\nreopened: 1" in output


def test_a_stored_lab_of_schema_1_opens_whole(tmp_path):
    with sqlite3.connect(tmp_path / "lab.sqlite") as db:
        db.executescript((TESTS / "data/store-v1.sql").read_text())
    db.close()
    run, served = ts.Lab(tmp_path, "cpu:0").runs()
    assert served.status().services().windows_met[0] == served.status().latencies().latency_s.count() > 0
    report, predictor = run.status(), Store(tmp_path).predictor()
    frame = rows(report)
    assert frame.state.to_dict() == {"a": "done", "b": "done", "dropped": "failed", "flaky": "failed"}
    assert (frame.partners.a, frame.attempt.flaky, frame.steps_done.b) == (["b"], 2, 200)
    assert frame.error.flaky.endswith("loss is <NaN>")
    assert len(report.history("a")) > 3
    assert report.coruns().slowdown.notna().tolist() == [True, True]
    assert {"started", "ended", "retried"} <= set(run.events().event)
    assert predictor.profile("CPU core", "w").step_s == pytest.approx(0.022, abs=0.005)
    assert predictor.measured("CPU core").keys() == {("w", "w")}
    assert run._store.described(run._job("dropped").id)[0].after == ("flaky",)
    assert run._store._version() == 3


def test_a_stored_lab_of_schema_2_opens_whole(tmp_path):
    with sqlite3.connect(tmp_path / "lab.sqlite") as db:
        db.executescript((TESTS / "data/store-v2.sql").read_text())
        memory = '{"jobs":2,"reason":"memory: 9 of 8 GiB","passing":false,"looser_limit":null}'
        db.execute("INSERT INTO bottlenecks VALUES (1, 'CPU-1', 0, ?)", [memory])
    db.close()
    [run] = ts.Lab(tmp_path, "cpu:0").runs()
    report, store, kind = run.status(), Store(tmp_path), "CPU core (AMD EPYC)"
    frame = rows(report)
    assert frame[["state", "steps_done", "put_back_s"]].to_numpy().tolist() == [["done", 600, 0]] * 5
    assert (frame.partners["seed 4"], frame.slowdown.round(2)["seed 4"]) == (["seed 2", "seed 3"], 1.04)
    assert report.group_notes == [
        "cpu:0: up to 3 jobs at once. At 3 jobs, the next one waited: max_jobs_per_device is 3."
    ]
    assert [refusal.cause for refusal in store.refusals(1)["CPU-1"]] == ["memory"]
    assert (len(run.events()), store.predictor().timed_size(kind, "w")) == (16, 3)
    assert not store.predictor().profile(kind, "w").own_clock
    assert store._version() == 3
