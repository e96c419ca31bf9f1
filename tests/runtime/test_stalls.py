"""A policy that hangs is given up on, a stalled supervisor shows, and cancelling works all the same."""

import os
import time
from contextlib import suppress

import psutil
import pytest
from helpers import alive, process_of, rows, supervisor_of, until

import tensorshare as ts
from tensorshare.cli import doctor, main
from tensorshare.runtime import heartbeat


def stubborn():
    while True:
        with suppress(BaseException):
            time.sleep(60)


@pytest.mark.parametrize("hang", [lambda: time.sleep(600), stubborn], ids=["asleep", "deaf to interrupts"])
def test_a_policy_that_hangs_fails_its_own_jobs_and_the_lab_goes_on_unwatched(lab, tmp_path, hang):
    def policy(view):
        hang()

    policy.deadline_s = 0.5
    hung = lab.run(ts.Job("true", "a"), policy)
    lab.run(ts.Job(["touch", tmp_path / "ran"]))
    until((tmp_path / "ran").exists, 60)
    assert "The policy policy took over 0.5 s to decide" in rows(hung.wait(60)).error.a
    policy.deadline_s = "long"
    with pytest.raises(ts.InputError, match="deadline_s must be a number"):
        lab.run(ts.Job("true"), policy)


def date_back(lab):
    with (lab.path / heartbeat.BEAT).open("r+b") as file:
        at, *rest = heartbeat._RECORD.unpack(file.read())
        os.pwrite(file.fileno(), heartbeat._RECORD.pack(at - heartbeat.STALLED_AFTER_S, *rest), 0)
    assert heartbeat.stall(lab.path)


@pytest.fixture
def stop_supervisor(lab):
    """Return a function that stops the supervisor. Its last beat is dated back, so nothing is waited for."""
    stopped = []

    def stop():
        stopped.append(supervisor := supervisor_of(lab))
        supervisor.suspend()
        until(lambda: supervisor.status() == psutil.STATUS_STOPPED)
        date_back(lab)
        return supervisor

    yield stop
    for process in stopped:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def test_a_stall_shows_everywhere_and_cancelling_works(lab, stop_supervisor, capsys, tmp_path):
    jobs = [ts.Job("echo pid $$; exec sleep 600", "running"), ts.Job(["touch", tmp_path / "ran"], "queued")]
    run, other = lab.run(jobs, "dedicated"), lab.run(ts.Job("true"), "dedicated")
    job, where = process_of(run, "running"), ["--lab", str(lab.path), "--devices", "cpu:0"]
    until(lambda: rows(run).state.running == "running")
    assert not run.status().stalled
    supervisor = stop_supervisor()
    assert run.status().stalled
    assert f"kill -9 {supervisor.pid}" in run.status().holds[0]
    with pytest.warns(UserWarning, match="has been stalled"), pytest.raises(TimeoutError):
        run.wait(0.2)
    for command in ("status", "report"):
        main([command, *where])
        assert "has been stalled" in capsys.readouterr().out
    assert [finding.state for finding in doctor._supervisor(lab)] == ["fault"]
    with pytest.raises(ts.TensorShareError, match="has been stalled"):
        run.suspend("running")
    assert run.cancel() == ["running", "queued"]
    assert (alive(job), alive(supervisor), set(rows(run).state)) == (False, False, {"cancelled"})
    assert rows(other.wait(60)).state.true == "done"
    assert not (tmp_path / "ran").exists()
    assert not list(lab.path.glob("jobs/[12]/launch.json"))


def test_cancelling_works_while_a_stalled_supervisor_has_the_store_locked(lab, tmp_path):
    def policy(view):
        from tensorshare.runtime.store import Store

        with Store(tmp_path / "lab").transaction():
            (tmp_path / "locked").touch()
            time.sleep(600)

    policy.deadline_s = 100
    run = lab.run(ts.Job("true"), policy)
    until((tmp_path / "locked").exists)
    date_back(lab)
    assert "in the policy of run 1" in until(lambda: run.status().holds)[0]
    assert run.cancel() == ["true"]
    assert rows(run).state.true == "cancelled"


def test_a_dead_supervisor_does_not_count_as_stalled(lab, stop_supervisor):
    process_of(lab.run(ts.Job("echo pid $$; exec sleep 600", "job")), "job")
    stop_supervisor().kill()
    until(lambda: not heartbeat.stall(lab.path))
