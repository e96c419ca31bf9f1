"""Changing a queue that is under way: updates, drains, `fail_fast`, retries and `on_finish`."""

import math
import os
import subprocess
import sys

import pytest
from helpers import alive, process_of, rows, stepper, supervisor_of, until
from virtual import Cluster, Sim

import tensorshare as ts
from tensorshare.runtime import finisher


def gated(path, name, then="true", **options):
    """A job that waits until a file exists."""
    return ts.Job(f"echo pid $$; until [ -e {path} ]; do sleep 0.05; done; {then}", name, **options)


def test_an_update_reaches_waiting_blocked_and_running_jobs_and_their_retries(lab, tmp_path):
    def one_at_a_time(view):
        [device] = view.devices
        for job in device.jobs:
            (tmp_path / f"{job.task.name} {job.budget.limit} {job.task.priority}").touch()
        first = [] if device.jobs else list(view.waiting)[:1]
        return {task.id: ts.Placement(device.address) for task in first}

    jobs = [gated(tmp_path / "go", "first"), ts.Job("true", "a"), ts.Job("false", "b", env={"A": 1})]
    run = lab.run([*jobs, ts.Job("true", "c", after="first"), ts.Job("true", "d")], one_at_a_time)
    process_of(run, "first")
    assert run.update("b", max_slowdown=1.1, priority=1) == ["b"]
    run.update("c", priority=1)
    run.update("a", priority=-1)
    run.update("first", max_slowdown=2, priority=5)
    until((tmp_path / "first 2.0 5").exists)
    (tmp_path / "go").touch()
    frame = rows(run.wait(60))
    assert frame.sort_values("launch_s").index.tolist() == ["first", "b", "c", "d", "a"]
    assert (
        run.events().query("name == 'b' and event == 'updated'").detail.item()
        == "max_slowdown=1.1, priority=1"
    )
    run.retry()
    assert rows(run.wait(60)).loc["b", ["attempt", "max_slowdown"]].tolist() == [2, 1.1]
    assert run.update(priority=1) == []
    for name, values, cause in [
        ("a", {"priority": 1}, "is done, so it cannot be updated"),
        ("a", {}, "Give a new"),
        ("a", {"max_slowdown": 0.5}, "at least 1"),
        ("a", {"priority": 0.5}, "whole number"),
        ("z", {"priority": 1}, "no job named 'z'"),
    ]:
        with pytest.raises(ts.InputError, match=cause):
            run.update(name, **values)


def test_a_job_with_an_infinite_parameter_can_be_updated(lab, tmp_path):
    run = lab.run(gated(tmp_path / "go", "a", parameters={"max_norm": math.inf}))
    run.update(max_slowdown=2, priority=3)
    assert list(lab._store.requests.updates().values()) == [(2, 3)]
    assert run.results().max_norm.item() == math.inf


def test_a_drained_device_takes_no_job_and_those_that_can_move_do(fake_gpus, open_lab, tmp_path):
    fake_gpus([{"uuid": f"GPU-{n}", "bus": n} for n in range(2)])
    lab = open_lab(None)
    assert lab.drain("cuda:1").free
    movable = stepper("movable", 5, checkpoint=0.1, until=tmp_path / "go")
    run = lab.run([gated(tmp_path / "go", "fixed"), movable], "blind")
    until(lambda: rows(run).suspends_by.movable)
    assert set(rows(run).device.str[:6]) == {"cuda:0"}
    with pytest.raises(ts.InputError, match="cuda:1 is drained"):
        run.migrate("movable", "cuda:1")
    assert (lab.undrain(), lab.undrain("cuda:1")) == (["cuda:1"], [])
    left = open_lab("cuda:1").drain("cuda:0")
    assert (left.free, rows(left).leaves.fixed, lab.drained) == (False, "when it ends", ["cuda:0"])
    until(lambda: rows(run).device.movable.startswith("cuda:1"))
    run.add(ts.Job("true", "new"))
    until(lambda: rows(run).state.new == "done")
    assert (rows(run).device.new[:6], rows(run).state.fixed) == ("cuda:1", "running")
    (tmp_path / "go").touch()
    assert set(rows(run.wait(60)).state) == {"done"}


def test_a_lab_that_is_wholly_drained_says_so_and_goes_on_once_that_is_undone(lab):
    lab.drain("cpu:0")
    run = lab.run(ts.Job("true"))
    assert "cpu:0 for now: it is drained" in until(lambda: run.status().holds)[0]
    assert "drained" in repr(lab)
    with pytest.raises(ts.DeviceError, match="cpu:0 is drained"):
        lab.profile(stepper("job"))
    with pytest.raises(ts.DeviceError, match="Unknown device 'nowhere'"):
        lab.drain("nowhere")
    lab.undrain("cpu:0")
    assert rows(run.wait(60)).state.true == "done"


@pytest.mark.parametrize("of_run", [True, False])
def test_fail_fast_starts_nothing_more_and_one_call_retries_it_all(lab, tmp_path, of_run):
    bad = gated(tmp_path / "go", "bad", f"test -e {tmp_path}/mended", retries=1, fail_fast=not of_run)
    rest = [ts.Job("true", name, priority=-1) for name in ("next", "unwanted")]
    run = lab.run([bad, *rest, ts.Job("true", "child", after=bad)], "dedicated", fail_fast=of_run)
    run.cancel("unwanted")
    (tmp_path / "go").touch()
    report = run.wait(60)
    frame = rows(report)
    assert frame.state.tolist() == ["cancelled", "cancelled", "failed", "failed"]
    assert (frame.attempt.bad, frame.launch_s.count()) == (2, 1)
    assert "bad failed, so fail_fast ended 2 other jobs." in report.notes
    (tmp_path / "mended").touch()
    assert run.retry() == ["next", "child", "bad"]
    assert rows(run.wait(60)).state.to_dict() == dict.fromkeys(["next", "child", "bad"], "done") | {
        "unwanted": "cancelled"
    }
    assert run.retry() == []


def test_fail_fast_ends_running_jobs_and_spares_other_runs(lab, tmp_path):
    run = lab.run([gated(tmp_path / "never", "long"), ts.Job("false", "bad")], "blind", fail_fast=True)
    other = lab.run([ts.Job("false"), ts.Job("true")], "dedicated")
    assert rows(run.wait(60)).state.tolist() == ["cancelled", "failed"]
    assert rows(other.wait(60)).state.tolist() == ["failed", "done"]


def test_a_job_that_waits_for_another_can_be_put_on_hold(lab, tmp_path):
    children = [ts.Job("true", name, after="first") for name in ("held", "released")]
    run = lab.run([gated(tmp_path / "go", "first"), *children], "dedicated")
    for name in ("held", "released"):
        run.suspend(name)
    run.resume("released")
    until(lambda: rows(run).state.tolist() == ["running", "suspended", "queued"])
    (tmp_path / "go").touch()
    until(lambda: rows(run).state.released == "done")
    assert rows(run).state.held == "suspended"
    run.resume("held")
    assert set(rows(run.wait(60)).state) == {"done"}


def test_on_finish_runs_once_as_its_submitter_would_with_no_notebook_and_a_new_supervisor(lab, tmp_path):
    line = 'echo "$MY_TOKEN $TENSORSHARE_OUTCOME $TENSORSHARE_SUMMARY" >> ended; echo $MY_TOKEN; exit 3'
    job = "echo pid $$; until [ -e go ]; do sleep 0.05; done"
    code = f"import tensorshare as ts; ts.Lab('lab', 'cpu:0').run(ts.Job({job!r}, 'a'), on_finish={line!r})"
    env = os.environ | {"MY_TOKEN": "secret-1234"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, umask=0o027, check=True)
    [run] = lab.runs()
    process_of(run, "a")
    (first := supervisor_of(lab)).kill()
    until(lambda: not alive(first))
    run.status()  # The next supervisor has this process's environment, which lacks the token.
    (tmp_path / "go").touch()
    until(lambda: lab._store.finishers.progress(run.id)[1])
    assert run.status().notes[0] == "on_finish exited with code 3. Last output:\n***********"
    assert (tmp_path / "ended").stat().st_mode & 0o777 == 0o640
    assert not [
        path for path in lab.path.rglob("*") if path.is_file() and b"secret-1234" in path.read_bytes()
    ]
    run.add(ts.Job("true"))
    run.wait(60)
    finisher.main(lab.path, run.id)
    assert (tmp_path / "ended").read_text() == "secret-1234 done Run 1: 1 done\n"


def test_on_finish_waits_for_the_end_follows_a_cancel_and_is_checked_first(lab, tmp_path):
    for command, cause in [
        ("no-such-program x", "no such command"),
        (print, "takes a command"),
        ("", "empty"),
    ]:
        with pytest.raises(ts.InputError, match=f"on_finish.*{cause}"):
            lab.run(ts.Job("true"), on_finish=command)
    assert not lab.runs()
    run = lab.run(ts.Job("sleep 60"), on_finish=f"echo $TENSORSHARE_OUTCOME >> {tmp_path}/ended")
    assert not lab._store.finishers.claim(run.id)
    run.cancel()
    until(lambda: lab._store.finishers.progress(run.id) == (True, ""))
    assert ((tmp_path / "ended").read_text(), run.status().notes) == ("cancelled\n", [])


def test_the_guard_holds_a_running_job_to_its_new_limit():
    def slowdown_of_a(update):
        cluster = Cluster([Sim(name, busy=0.5, limit=2.0) for name in "ab"]).run(until=8)
        assert len(cluster.engine.running) == 2
        if update:
            cluster.engine.update(0, 1.1, 0)
        return cluster.run().sims[0].status.slowdown

    assert slowdown_of_a(update=True) <= 1.1 < slowdown_of_a(update=False)
