"""A dead supervisor never leaves a job paused, and the next one carries on."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import alive, process_of, rows, stepper, supervisor_of, until

import tensorshare as ts
from tensorshare.devices.reports import StepReports


def paused_pair(lab, **liar_flags):
    tight = stepper("tight", 10**5, max_slowdown=1.7, busy=0.01, wait=0, declare=False)
    lab.profile([tight, stepper("liar")], seconds=1)
    return lab.run([tight, stepper("liar", 10**5, max_slowdown=100, **liar_flags)])


def kill_supervisor_when(lab, condition):
    """Stop it first, so that it cannot undo the condition between the check and the kill."""
    supervisor = supervisor_of(lab)
    while True:
        until(condition, 60)
        supervisor.suspend()
        time.sleep(0.15)
        if condition():
            return supervisor.kill()
        supervisor.resume()


def test_a_job_asleep_in_the_hook_wakes_when_the_supervisor_dies(lab):
    run = paused_pair(lab, real_busy=0.05)
    reports = StepReports(lab.path / "jobs" / "4" / "steps")
    kill_supervisor_when(lab, lambda: reports.read(False).held)
    steps = reports.read(False).steps
    until(lambda: reports.read(False).steps > steps + 5)
    assert rows(run).state.tolist() == ["running", "running"]


def test_a_job_stopped_by_signal_continues_when_the_supervisor_dies(lab):
    liar = process_of(paused_pair(lab, start_up=600), "liar")
    kill_supervisor_when(lab, lambda: liar.status() == psutil.STATUS_STOPPED)
    until(lambda: liar.status() == psutil.STATUS_RUNNING)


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


def test_a_job_whose_keeper_is_killed_keeps_its_slot_until_it_ends(lab):
    run = lab.run([stepper("orphan"), stepper("next", 1)], "dedicated")
    process_of(run, "orphan").parent().kill()
    frame = rows(run.wait())
    assert frame.steps_done.orphan == 100
    assert frame.wait_s["next"] > 2
    assert "exit code is unknown" in frame.error.orphan


def test_a_supervisor_that_cannot_start_is_an_error_and_loses_no_job(lab, tmp_path, monkeypatch):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "rustworkx.py").write_text("raise ImportError('a broken install')")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "broken")
        run = lab.run(stepper("job", 1))
        with pytest.raises(ts.TensorShareError, match=r"(?s)supervisor keeps stopping.*a broken install"):
            run.wait()
    assert rows(run.wait()).state.job == "done"


def test_a_dry_run_is_still_stopped_if_its_supervisor_dies(lab):
    with ThreadPoolExecutor(1) as pool:
        profiles = pool.submit(lab.profile, stepper("job", 3000), seconds=2)
        until(lambda: StepReports(lab.path / "jobs" / "1" / "steps").read(False).steps > 20)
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
