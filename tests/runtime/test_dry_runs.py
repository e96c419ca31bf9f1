"""`lab.profile` on real processes."""

import shlex
import sys

import pandas
import pytest
from helpers import STEPPER, all_logs, python, rows, stepper

import tensorshare as ts


@pytest.mark.quiet
def test_a_dry_run_measures_a_real_process_and_stops_it_early(lab):
    jobs = [
        stepper("busy", 10**6, busy=0.02, wait=0, mib=200),
        stepper("idle", 10**6, wait=0.03, warm_up=0.5),
    ]
    profiles = lab.profile(jobs, seconds=1)
    busy, idle = (row for _, row in rows(profiles).iterrows())
    assert idle.busy_share < 0.2 < busy.busy_share
    assert 0.03 < idle.step_s < 0.1  # with the warm-up it would be longer
    assert busy.peak_memory_mib - idle.peak_memory_mib == pytest.approx(200, abs=20)
    assert (busy.workers, idle.workers) == (1, 1)
    assert busy.device.startswith("CPU core")
    assert "peak memory may lie ahead" in busy.note
    assert profiles.utilisation().groupby("name").size().min() >= 3


def test_profiles_are_stored_and_shared_by_workload_until_refreshed(lab):
    jobs = [stepper(name, 20, workload="same") for name in "ab"]
    first = rows(lab.profile(jobs))
    pandas.testing.assert_frame_equal(first, rows(ts.Lab(lab.path, ["cpu:0"]).profile(jobs)))
    assert first.step_s.a == first.step_s.b
    assert len(all_logs(lab)) == 1
    assert rows(lab.profile(jobs, refresh=True)).step_s.a != first.step_s.a
    assert len(all_logs(lab)) == 2


@pytest.mark.quiet
def test_a_script_that_shows_no_steps_is_reported_and_never_paired(lab):
    jobs = [python("pass", "brief"), python("import time; time.sleep(600)", "endless"), stepper("normal", 30)]
    frame = rows(lab.profile(jobs, timeout_s=2))
    for name in ("brief", "endless"):
        assert pandas.isna(frame.step_s[name])
        assert "shows no steps" in frame.note[name]
        assert "ts.step()" in frame.note[name]
    assert set(lab.predict(jobs).to_frame().source) == {"unknown"}
    assert lab.select_pairs(jobs).alone == ["brief", "endless", "normal"]


def test_a_crash_is_raised_with_its_output_after_the_other_profiles_are_stored(lab):
    good = stepper("good", 20)
    with pytest.raises(ts.JobFailed, match=r"(?s)'bad' exited with code 1.*KeyError: 'dataset'"):
        lab.profile([python("{}['dataset']", "bad"), good])
    assert rows(lab.profile(good)).step_s.good > 0
    assert len(all_logs(lab)) == 2


def test_a_dry_run_turns_trackers_off_and_is_killed_outright(lab, tmp_path):
    code = """if True:
        import os, signal, sys, time, tensorshare as ts
        print(os.environ["TENSORSHARE_PROFILING"] + os.environ["WANDB_MODE"])
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            while True:
                time.sleep(0.01)
                ts.step()
        finally:
            print("uploading")
    """
    lab.profile(python(code, cwd=tmp_path, env={"WANDB_MODE": "online"}), seconds=0.2)
    assert all_logs(lab) == ["1disabled\n"]


@pytest.mark.quiet
def test_processes_that_step_together_are_workers_and_those_in_turn_add_up(lab):
    one = shlex.join([sys.executable, str(STEPPER), "--steps", "60"])
    jobs = [ts.Job(f"{one} & setsid -w {one}; wait", "together"), ts.Job(f"{one} && {one}", "in turn")]
    assert rows(lab.run(jobs, "dedicated").wait()).steps_done.tolist() == [60, 120]
    assert rows(lab.profile(jobs)).workers.tolist() == [2, 1]
    assert "worker counts differ" in lab.select_pairs(jobs).to_frame().reason[0]
