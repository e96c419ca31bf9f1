"""Suspend, resume and migrate, with real processes."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
from helpers import TESTS, alive, process_of, python, rows, stepper, supervisor_of, until
from on_device import Jobs

import tensorshare as ts
from tensorshare.cli import main

two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPU cores")


def row(run, name="job"):
    return rows(run).loc[name]


def goes_on(run, name="job", more=1):
    """Wait until it has taken further steps."""
    before = row(run, name).steps_done
    until(lambda: (now := row(run, name)).state == "running" and now.steps_done >= before + more, 90)
    return row(run, name)


def endless(tmp_path, name="job", **flags):
    return stepper(name, 5, declare=False, until=tmp_path / "end", **flags)


@two_cores
def test_a_job_suspended_three_times_and_moved_ends_with_the_same_weights(open_lab, tmp_path):
    command, gate = [sys.executable, TESTS / "scripts" / "resumable.py"], tmp_path / "gate"
    alone = subprocess.Popen(
        command, env=os.environ | {"GATE": str(tmp_path), "OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE
    )
    lab = open_lab(["cpu:0", "cpu:1"])
    run, devices = lab.run(ts.Job(command, "job", steps=280, env={"GATE": gate})), []
    for device in ("cpu:1", None, "cpu:0"):
        devices.append(goes_on(run, more=3).device[:5])
        if device:
            run.migrate("job", device)
        else:
            run.suspend("job")
            assert lab.usage(0.01).to_frame().jobs.map(len).sum() == 0
            run.migrate("job", "cpu:1")  # This resumes it too.
    gate.touch()
    end = rows(run.wait()).loc["job"]
    assert run.logs("job", 1) == alone.communicate()[0].decode().strip()
    assert (end.state, end.suspensions, end.steps_done, end.attempt) == ("done", 3, 280, 1)
    assert [*devices, end.device[:5]] == ["cpu:0", "cpu:1", "cpu:1", "cpu:0"]
    assert end.slowdown >= 1 + end.suspended_s / (end.run_s - end.suspended_s) > 1
    assert not list(lab.path.glob("jobs/*/checkpoints")) + list(lab.path.glob("jobs/*/launch.json"))


DIES_SAVING = """
import os, signal, sys, time, tensorshare as ts
class Fuse:
    def state_dict(self): return self
    def load_state_dict(self, state): pass
    def __reduce__(self):
        if os.path.exists("kill"):
            os.remove("kill")
            print("dying at", state["step"], flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        print("saved", state["step"], flush=True)
        return dict, ()
state = {"step": 0, "ballast": bytes(200_000)}
checkpoint = ts.Checkpoint(state, Fuse(), every_s=float(sys.argv[1]))
print("from", state["step"], flush=True)
for step in checkpoint.loop(range(10**6)):
    assert step == state["step"]
    state["step"] += 1
    time.sleep(0.02); ts.step()
    if os.path.exists("end"): break
"""


@pytest.mark.parametrize("asked", [True, False], ids=["for a suspension", "routine"])
def test_a_kill_during_a_save_loses_only_the_steps_since_the_last_good_one(lab, tmp_path, asked):
    command = [sys.executable, "-c", DIES_SAVING, 1000 if asked else 0.2]
    run = lab.run(ts.Job(command, "job", cwd=tmp_path))
    goes_on(run)
    if asked:
        run.suspend("job"), run.resume("job"), goes_on(run, more=5)
    until(lambda: "saved" in run.logs("job"))
    (tmp_path / "kill").touch()
    run.suspend("job") if asked else run.wait()
    said = [line.split() for line in run.logs("job").splitlines()]
    good = [int(words[-1]) for words in said if words[0] == "saved"][-1]
    assert said[-1][0] == "dying"
    assert int(said[-1][-1]) > good
    (tmp_path / "end").touch()
    run.resume("job") if asked else run.retry("job")
    end = rows(run.wait()).loc["job"]
    assert (end.state, end.steps_done) == ("done", good + 1)
    assert f"from {good}" in run.logs("job").splitlines()


ON_SIGNAL = """
import os, signal, subprocess, sys, time, tensorshare as ts
step = int(open("at").read()) if os.path.exists("at") else 0
print("start", step, os.environ["TENSORSHARE_RESTARTS"], flush=True)
def save(*_):
    with open("at", "w") as file: file.write(str(step))
    if "SLURM_JOB_ID" not in os.environ: sys.exit(0)
    subprocess.call(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
signal.signal(signal.Signals[sys.argv[1]], save)
while not os.path.exists("end"):
    time.sleep(0.02); step += 1; ts.step()
"""


@pytest.mark.parametrize(("suspend", "caught"), [("SIGTERM", "SIGTERM"), ("slurm", "SIGUSR1")])
def test_a_script_that_saves_on_a_signal_is_suspended_by_it(lab, tmp_path, suspend, caught):
    line = f"{shlex.join([sys.executable, '-c', ON_SIGNAL, caught])} && echo evaluated"
    run = lab.run(ts.Job(line, "job", cwd=tmp_path, suspend=suspend))
    goes_on(run)
    run.suspend("job")
    assert (row(run).state, row(run).suspends_by) == ("suspended", "signal")
    assert run.logs("job") == "start 0 0"
    (tmp_path / "end").touch()
    run.resume("job")
    assert rows(run.wait()).state.job == "done"
    assert run.logs("job").splitlines()[1:] == [f"start {(tmp_path / 'at').read_text()} 1", "evaluated"]


def test_a_job_with_no_means_is_never_evicted(lab, tmp_path):
    run = lab.run(endless(tmp_path), policy="shortest-remaining")
    process = process_of(run, "job")
    run.add(stepper("short", 1))
    with pytest.raises(ts.InputError, match="cannot be suspended, and runs on"):
        run.suspend("job")
    assert alive(process)
    assert rows(run).state.tolist() == ["running", "queued"]
    (tmp_path / "end").touch()
    assert rows(run.wait()).suspensions.tolist() == [0, 0]


WORKER_CATCHES = """import os, signal, time, tensorshare as ts
if not os.fork():
    signal.signal(signal.SIGTERM, print), time.sleep(99)
while True:
    time.sleep(0.02), ts.step()"""


def test_a_signal_is_offered_only_where_the_script_itself_catches_it_and_never_is_obeyed(tmp_path):
    catches = "import signal, time; signal.signal(signal.SIGUSR1, print); time.sleep(99)"
    with Jobs(tmp_path) as jobs:
        without = [
            jobs.start(replace(endless(tmp_path), suspend="SIGUSR1")),
            jobs.start(replace(endless(tmp_path, checkpoint=600), suspend="never")),
            jobs.start(python(WORKER_CATCHES, suspend="SIGTERM")),
        ]
        stepless = jobs.start(
            ts.Job(f"cd .; {shlex.join([sys.executable, '-c', catches])}", suspend="SIGUSR1")
        )
        until(lambda: stepless.poll().suspend_method == "signal")
        until(lambda: all(job.poll().steps > 60 for job in without))
        assert [job.poll().suspend_method for job in without] == [""] * 3


def test_a_short_job_takes_the_device_of_a_long_one_whose_slowdown_shows_it(lab, tmp_path):
    run = lab.run(replace(endless(tmp_path, checkpoint=600), steps=10**5), policy="fine-grained")
    goes_on(run, more=80)
    assert 0 < row(run).left_error_s < row(run).left_s
    run.add(stepper("short", 50))
    until(lambda: row(run, "short").state == "done")
    goes_on(run)
    (tmp_path / "end").touch()
    long, short = (row for _, row in rows(run.wait()).iterrows())
    assert long.suspended_s > short.run_s
    assert long.end_s > short.end_s
    assert long.slowdown >= 1 + long.suspended_s / long.run_s
    steps = run.events().query("name == 'job' and event != 'profiled'")
    assert steps.event.tolist() == ["started", "leaving", "suspended", "restored", "ended"]
    assert "short" in steps.detail.iloc[1]


def test_a_suspended_job_outlives_the_supervisor_and_can_be_cancelled(lab, tmp_path, capsys):
    run = lab.run([endless(tmp_path, checkpoint=600), endless(tmp_path, "next")], policy="dedicated")
    where = ["--lab", str(lab.path), "--devices", "cpu:0", "--json"]
    goes_on(run)
    assert [main(["suspend", name, *where]) for name in ("next", "job")] == [0, 0]
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {"run": run.id, "jobs": ["job"]}
    before = row(run)
    supervisor_of(lab).kill()
    until(lambda: row(run).suspended_s > before.suspended_s + 1)
    assert rows(run).state.tolist() == ["suspended"] * 2
    assert main(["migrate", "job", "cpu:7", *where]) == 2
    assert main(["resume", "job", *where]) == 0
    assert goes_on(run).suspended_s > before.suspended_s + 1
    with pytest.raises(ts.InputError, match="is running, not suspended"):
        run.resume("job")
    run.suspend("job")
    assert run.cancel() == ["job", "next"]
    assert (row(run).state, row(run).suspensions) == ("cancelled", 2)
    assert row(run).steps_done > before.steps_done
    assert not list(lab.path.glob("jobs/*/launch.json"))


def test_a_save_that_fails_leaves_the_job_running(lab, tmp_path):
    code = "import time, tensorshare as ts\nfor _ in ts.Checkpoint(path='/dev/null/x').loop(range(10**6)):\n"
    run = lab.run(python(f"{code} time.sleep(0.02); ts.step()"))
    goes_on(run)
    with pytest.raises(ts.InputError, match="could not be suspended"):
        run.suspend("job")
    assert "no checkpoint was saved" in run.logs("job")
    assert goes_on(run).suspensions == 0


@pytest.fixture
def checkpointable(fake_gpus, tmp_path, monkeypatch):
    """Call it for a job that has the fake cuda-checkpoint on its PATH."""

    def make(driver, fault="", **env):
        fake_gpus([{"uuid": "GPU-a"}, {"uuid": "GPU-b"}])
        monkeypatch.setenv("FAKE_DRIVER", f"{driver}.1")
        env |= {"PATH": f"{TESTS / 'fakes'}:{os.environ['PATH']}", "FAKE_CHECKPOINT": tmp_path / "calls"}
        return endless(tmp_path, env=env | {"FAKE_CHECKPOINT_FAULT": fault})

    return make


@contextmanager
def asked_to_suspend(job, tmp_path):
    with Jobs(tmp_path, "cuda:0") as jobs:
        started = jobs.start(job)
        until(lambda: started.poll().suspend_method == "cuda-checkpoint")
        started.suspend()
        yield started


def steps_on(job):
    before = job.poll().steps
    return until(lambda: (sample := job.poll()).steps > before and sample)


def checkpoint_calls(tmp_path, process):
    return (tmp_path / "calls").read_text().replace(f" --pid {process.pid}", "").splitlines()


LOCK, CHECKPOINT, RESTORE, UNLOCK = (
    f"--action {action}" for action in ("lock --timeout 30000", "checkpoint", "restore", "unlock")
)


def test_cuda_checkpoint_parks_an_unmodified_job_which_resumes_where_it_was(
    checkpointable, open_lab, tmp_path
):
    job = checkpointable(570)
    process = process_of(run := open_lab(None).run(job), "job")
    until(lambda: row(run).suspends_by == "cuda-checkpoint")
    with pytest.raises(ts.InputError, match="resumes only where it was"):
        run.migrate("job", "cuda:1")
    run.suspend("job")
    assert process.status() == psutil.STATUS_STOPPED
    run.resume("job")
    assert goes_on(run, more=5).device.startswith("cuda:0")
    run.suspend("job")
    assert checkpoint_calls(tmp_path, process) == [LOCK, CHECKPOINT, RESTORE, UNLOCK, LOCK, CHECKPOINT]
    run.cancel()
    until(lambda: not alive(process))


@pytest.mark.parametrize(("driver", "fault"), [(550, ""), (570, "old")])
def test_an_old_driver_or_program_is_toggled(checkpointable, tmp_path, driver, fault):
    with asked_to_suspend(checkpointable(driver, fault), tmp_path) as job:
        assert job.wait().exit.suspended == "cuda-checkpoint"
        steps_on(job.start())
        until(lambda: checkpoint_calls(tmp_path, job.process()) == ["--toggle"] * 2)


@pytest.mark.parametrize(
    ("driver", "fault", "words", "last_call"),
    [
        (570, "busy", "device not ready", "--action lock --timeout 200"),
        (570, "refused", "not supported", UNLOCK),
        (550, "busy", "timed out after 2 s", "--toggle"),
        (550, "late", "timed out after 2 s", "--toggle"),
    ],
)
def test_a_job_runs_on_if_cuda_checkpoint_fails_or_times_out(
    checkpointable, tmp_path, driver, fault, words, last_call
):
    given, state = (
        checkpointable(driver, fault, TENSORSHARE_CUDA_CHECKPOINT_TIMEOUT_S=2),
        tmp_path / "calls.state",
    )
    with asked_to_suspend(given, tmp_path) as job:
        until(lambda: "The job is not suspended" in job.log())
        assert words in job.log()
        until(lambda: state.read_text() == "running\n" if state.exists() else fault == "busy")
        assert checkpoint_calls(tmp_path, job.process())[-1] == last_call
        sample = steps_on(job)
        assert (sample.suspend_method, sample.exit) == ("", None)


def test_a_job_that_cuda_checkpoint_has_broken_fails_and_says_why(checkpointable, tmp_path):
    with asked_to_suspend(checkpointable(570, "fatal"), tmp_path) as job:
        assert job.wait().exit.code == -9
    assert "destroyed the job's GPU state" in job.log()


def test_a_cancel_does_not_wait_for_cuda_checkpoint(checkpointable, tmp_path):
    with asked_to_suspend(checkpointable(550, "busy"), tmp_path) as job:
        until((tmp_path / "calls").exists)
        assert job.end().code == -15
    assert "was cut short by a cancel" in job.log()


def test_cuda_checkpoint_is_never_used_under_mps(checkpointable, tmp_path):
    given = checkpointable(570, CUDA_MPS_PIPE_DIRECTORY=tmp_path / "pipes")
    with Jobs(tmp_path, "cuda:0") as jobs:
        job = jobs.start(given)
        until(lambda: job.poll().steps)
        job.suspend()
        until(lambda: job.poll().steps > 50)
        assert job.poll().suspend_method == ""
    assert not (tmp_path / "calls").exists()


def test_a_bad_timeout_for_cuda_checkpoint_is_refused(checkpointable, tmp_path):
    given = checkpointable(570, TENSORSHARE_CUDA_CHECKPOINT_TIMEOUT_S="soon")
    with Jobs(tmp_path, "cuda:0") as jobs:
        assert "must be a positive number" in jobs.start(given).wait().exit.error
