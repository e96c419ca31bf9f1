"""Real jobs that are put back, and the reasons for which jobs wait, as each face shows them."""

import json
import math
import os
import sys

import pytest
from helpers import STEPPER, alive, process_of, python, rows, stepper, supervisor_of, until

import tensorshare as ts
from tensorshare.cli import main

BUSY = {"busy": 0.02, "wait": 0, "declare": False, "max_slowdown": 1.5}
# This trains until its own clock says stop, or the file "go" exists before it begins.
BY_THE_CLOCK = """if True:
    import os, time, tensorshare as ts
    steps, began = 0, time.monotonic()
    while steps < 5 if os.path.exists("go") else time.monotonic() < began + 6:
        until = time.process_time() + 0.02
        while time.process_time() < until:
            pass
        steps += 1
        ts.step()
"""


def put_back(run, name):
    return until(lambda: (row := rows(run).loc[name]).put_back_s > 0.3 and row.state == "queued", 60)


@pytest.mark.quiet
def test_a_job_that_does_not_fit_waits_in_the_queue_with_its_process_and_every_face_says_why(
    lab, tmp_path, capsys
):
    jobs = [stepper("first", until=tmp_path / "go", **BUSY), stepper("second", 250, **BUSY)]
    run = lab.run([*jobs, stepper("dropped", 250, **BUSY), ts.Job("true", "last", after="second")])
    put_back(run, "second")
    process = process_of(run, "second")
    report = until(lambda: "does not pay" in rows(now := run.status()).reason.second and [now], 60)[0]
    frame = rows(report)
    assert frame.reason.second.startswith("put back on cpu:0: sharing does not pay here")
    assert (frame.reason["first"], frame.reason["last"]) == ("", "it comes after second")
    ts.widgets.save_report(report, tmp_path / "report.html")
    assert frame.reason.second in (tmp_path / "report.html").read_text()

    def in_the_shell():
        main(["status", "--lab", str(lab.path), "--json"])
        job = json.loads(capsys.readouterr().out)["runs"][0]["jobs"][1]
        return job["state"] == "queued" and job["reason"].startswith("put back on cpu:0")

    until(in_the_shell)
    (supervisor := supervisor_of(lab)).kill()
    until(lambda: not alive(supervisor))
    put_back(run, "dropped")
    dropped = process_of(run, "dropped")
    run.cancel("dropped")
    until(lambda: not alive(dropped))
    assert alive(process)
    (tmp_path / "go").touch()
    frame = rows(run.wait())
    assert frame.state.tolist() == ["done", "done", "cancelled", "done"]
    assert (frame.attempt.second, frame.steps_done.second, set(frame.reason)) == (1, 250, {""})
    assert 1 < frame.put_back_s.second < frame.wait_s.second
    assert frame.wait_s.second + frame.run_s.second == pytest.approx(frame.end_s.second)


@pytest.mark.quiet
def test_a_script_that_its_own_clock_cut_short_runs_again_alone(lab, tmp_path):
    clocked = python(BY_THE_CLOCK, "clocked", cwd=tmp_path, max_slowdown=1.5, restartable=True)
    run = lab.run([stepper("first", until=tmp_path / "end", **BUSY), clocked])
    until(lambda: rows(run).put_back_s.clocked > 6, 60)
    (tmp_path / "end").touch()
    until(lambda: rows(run).attempt.clocked == 2, 60)
    (tmp_path / "go").touch()
    assert rows(run.wait()).loc["clocked", ["state", "put_back_s"]].tolist() == ["done", 0]
    assert "own wall clock" in run.events().set_index("event").detail.retried


def test_scripts_with_no_steps_share_if_they_have_no_limit(lab, tmp_path):
    waits = "until [ -e go ]; do sleep 0.2; done # {seed}"
    run = lab.run(ts.sweep(waits, {"seed": range(2)}, max_slowdown=math.inf, cwd=tmp_path))
    until(lambda: set(rows(run).state) == {"running"}, 60)
    (tmp_path / "go").touch()
    assert rows(run.wait()).partners.map(len).tolist() == [1, 1]


@pytest.mark.quiet
def test_a_wait_for_a_core_counts_between_jobs_on_different_gpus(fake_gpus, open_lab):
    fake_gpus([{"uuid": f"GPU-{n}", "bus": n, "busy_pct": 5} for n in range(2)])
    command = [sys.executable, STEPPER, "--steps", 200, "--busy", 0.02, "--wait", 0]
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        run = open_lab(None).run([ts.Job(command, name, workload=name) for name in "ab"])
        frame = rows(run.wait())
    finally:
        os.sched_setaffinity(0, cores)
    assert frame.device.nunique() == 2
    for name in "ab":
        times = json.loads(run.logs(name, 1))
        own = (times["ended"] - times["began"]) / (200 * 0.02)
        # The supervisor and this test take a part of the core too, which is not the partner's doing.
        assert 1.25 < frame.slowdown[name] < 1.03 * own


def test_idle_openmp_threads_sleep_on_a_gpu_unless_the_user_says_otherwise(fake_gpus, open_lab, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    fake_gpus([{"uuid": "GPU-0", "bus": 0}])
    shows = "echo $OMP_WAIT_POLICY"
    run = open_lab(None).run([ts.Job(shows, "a"), ts.Job(shows, "b", env={"OMP_WAIT_POLICY": "ACTIVE"})])
    run.wait()
    assert [run.logs(name).strip() for name in "ab"] == ["PASSIVE", "ACTIVE"]
