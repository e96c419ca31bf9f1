"""A dead supervisor never leaves a job paused, and the next one carries on."""

import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from helpers import alive, process_of, rows, stepper, supervisor_of, until

import tensorshare as ts
from tensorshare.core.files import try_lock
from tensorshare.runtime import control
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.reports import StepReports
from tensorshare.runtime.store import Store


def paused_on_cue(lab, cue, **flags):
    """Run a job that a policy pauses once the file `cue` exists, since the guard would go by the load."""

    def policy(view):
        [device] = view.devices
        plan = {job.id: ts.Placement(device.address) for job in view.waiting}
        return plan | {job.task.id: ts.Placement(device.address, cue.exists()) for job in device.jobs}

    return lab.run(stepper("paused", 10**5, **flags), policy)


def after(cue, job):
    """Return a job that prints its process id, and begins its work once the file `cue` exists."""
    wait = f"echo pid $$; until [ -e {cue} ]; do sleep 0.05; done"
    return replace(job, cmd=f"{wait}; exec {shlex.join(job.cmd)}")


def kill_supervisor(lab):
    (supervisor := supervisor_of(lab)).kill()
    until(lambda: not alive(supervisor))


def test_a_job_asleep_in_the_hook_wakes_when_the_supervisor_dies(lab, tmp_path):
    run = paused_on_cue(lab, cue := tmp_path / "pause")
    reports = StepReports(JobFolder.of(lab.path, 1).steps)
    until(lambda: reports.read(False).steps)
    cue.touch()
    until(lambda: reports.read(False).standing_still)
    kill_supervisor(lab)
    steps = reports.read(False).steps
    until(lambda: reports.read(False).steps > steps + 5)
    assert rows(run).state.tolist() == ["running"]


def test_a_job_stopped_by_signal_continues_when_the_supervisor_dies(lab, tmp_path):
    job = process_of(paused_on_cue(lab, cue := tmp_path / "pause", start_up=600), "paused")
    cue.touch()
    until(lambda: job.status() == psutil.STATUS_STOPPED)
    kill_supervisor(lab)
    until(lambda: job.status() == psutil.STATUS_RUNNING)


def test_with_no_notebook_a_new_supervisor_learns_exit_codes_and_starts_nothing_twice(lab, tmp_path):
    tally = tmp_path / "tally"
    jobs = [
        after(tmp_path / "crash", stepper("ends", 20, crash_at=10, tally=tally)),
        after(tmp_path / "finish", stepper("goes on", 15, tally=tally)),
        stepper("queued", 5, tally=tally),
    ]
    run = lab.run(jobs, "blind")
    process_of(run, "ends"), process_of(run, "goes on")
    kill_supervisor(lab)
    (tmp_path / "crash").touch()
    # Only the keeper of the job that has ended can start a supervisor for the one that is queued.
    until(lambda: tally.exists() and len(tally.read_text().split()) == 2)
    (tmp_path / "finish").touch()
    frame = rows(run.wait())
    assert frame.exit_code.tolist() == [1, 0, 0]
    assert frame.steps_done.tolist() == [10, 15, 5]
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
    go = JobFolder.of(lab.path, 1).out / "go"  # A dry run shares only its own folder with the machine.
    with ThreadPoolExecutor(1) as pool:
        profiles = pool.submit(lab.profile, after(go, stepper("job", 10**6)), seconds=0.2)
        until(lambda: (log := JobFolder.of(lab.path, 1).log).exists() and log.read_text())
        supervisor_of(lab).kill()
        go.touch()
        assert 0 < rows(profiles.result()).steps.job < 10**6


def test_the_folders_of_a_deleted_store_are_kept_and_not_taken_for_new_jobs(lab):
    lab.run(ts.Job("echo old", "job")).wait()
    until(lambda: not control.is_held(lab.path / control.LOCK))
    for file in lab.path.glob("lab.sqlite*"):
        file.unlink()
    run = ts.Lab(lab.path, ["cpu:0"]).run(ts.Job("echo new", "job"))
    run.wait()
    assert run.logs("job") == "new"
    assert {log.read_text() for log in lab.path.glob("jobs/*/output.log")} == {"old\n", "new\n"}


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
    for journal in (JobFolder.of(lab.path, job).journal for job in (1, 2)):
        journal.write_text(journal.read_text().replace('command ["', 'command ["before the reboot '))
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
    run = lab.run(
        [after(tmp_path / "go", ts.Job(["true"], "first")), ts.Job(["touch", tmp_path / "ran"])], "dedicated"
    )
    process_of(run, "first")
    with Store(lab.path).transaction():
        (tmp_path / "go").touch()
        until((tmp_path / "ran").exists)
    assert rows(run.wait()).state.tolist() == ["done", "done"]


FULL_DISK = """if True:
    import contextlib, os, pathlib, subprocess, sys, time, tensorshare as ts
    from tensorshare.runtime.control import is_held
    def fill():
        with contextlib.suppress(OSError), open("ballast", "ab", buffering=0) as file:
            while file.write(b"x" * 4096):
                pass
    def until(condition):
        while not condition():
            time.sleep(0.05)
    def status():
        return subprocess.run([sys.executable, "-m", "tensorshare", "status", "--lab", "lab"]).returncode
    lab = ts.Lab("lab", "cpu:0")
    fails = ts.Job("until [ -e go ]; do sleep 0.05; done; exit 7", "a")
    run = lab.run([fails, ts.Job("true", "b")], "dedicated")
    until(lambda: os.path.exists("lab/jobs/1/began"))
    fill()
    try:
        lab.run(ts.sweep("true", {"n": range(50)}))
    except ts.TensorShareError as error:
        print(error)
    pathlib.Path("go").touch()
    until(lambda: not is_held(pathlib.Path("lab/jobs/1/keeper.lock")))
    print("status:", status(), "started:", os.path.exists("lab/jobs/2/began"))
    os.remove("ballast")
    print([row[1:3] for row in run.wait().cells()[1]], len(lab.runs()), lab._store.db.faults())
    until(lambda: not is_held(pathlib.Path("lab/supervisor.lock")))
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
        'mount -t tmpfs -o size=32m disk "$0" && cd "$0" && exec "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    output = subprocess.check_output([*small_disk, sys.executable, "-c", FULL_DISK], text=True)
    assert "its disk is full" in output
    assert "status: 0 started: False\n[['failed', 7], ['done', 0]] 1 []\nreopened: 1" in output
