"""Lengths are those of a whole command, run from its start to its end."""

import textwrap

import pytest
from helpers import profiled, python, rows, until

from tensorshare.runtime.store import Store

# The script saves its own progress, takes its orders from files, and cleans up once it has finished.
RESUMES = """
    import os, pathlib, signal, sys, time, tensorshare as ts
    saved = pathlib.Path("saved")
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
    for step in range(int(saved.read_text()) if saved.exists() else 0, 100):
        ts.step()
        if step == 50:
            saved.write_text("30")
            if os.path.exists("crash"):
                sys.exit(os.remove("crash") or 1)
            while os.path.exists("linger"):
                time.sleep(0.02), ts.step()
    saved.unlink()
"""


def resumable(folder, name="job", **options):
    return python(textwrap.dedent(RESUMES), name, cwd=folder, **options)


def learned(lab, job):
    return [steps for _, steps in Store(lab.path).past.lengths(job.profile_key, 3)]


def test_a_retry_that_goes_on_from_its_own_checkpoint_teaches_no_length(lab, tmp_path):
    (tmp_path / "crash").touch()
    job = resumable(tmp_path, retries=1)
    assert rows(lab.run(job, "dedicated").wait()).steps_done.job == 70
    assert learned(lab, job) == []
    assert rows(lab.run(job, "dedicated").wait()).steps.isna().job
    assert learned(lab, job) == [100]


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_a_run_after_an_unfinished_one_is_not_held_to_the_whole_length(lab, tmp_path, ending):
    job = resumable(tmp_path)
    lab.run(job, "dedicated").wait()
    (order := tmp_path / ("crash" if ending == "failed" else "linger")).touch()
    run = lab.run(job, "dedicated")
    if ending == "cancelled":
        until(lambda: rows(run).steps_done.job > 51)
        run.cancel()
        order.unlink()
    assert rows(run.wait()).state.job == ending

    def tell(view):
        raise ValueError([task.steps for task in view.waiting])

    assert "[None]" in rows(lab.run(job, tell).wait()).error.job
    report = lab.run(job, "dedicated").wait()
    assert (rows(report).steps_done.job, list(report.notes)) == (70, [])
    assert learned(lab, job) == [100]


def test_a_job_that_was_suspended_by_a_signal_teaches_no_length(lab, tmp_path):
    (tmp_path / "linger").touch()
    run = lab.run(job := resumable(tmp_path, suspend="SIGUSR1"), "dedicated")
    until(lambda: rows(run).steps_done.job > 51 and rows(run).suspends_by.job)
    run.suspend("job")
    (tmp_path / "linger").unlink()
    run.resume("job")
    assert rows(run.wait()).steps_done.job > 120  # It took the steps since its checkpoint twice.
    assert learned(lab, job) == []


def test_a_retry_from_our_checkpoint_teaches_the_whole_length(lab, tmp_path):
    code = """
        import os, sys, tensorshare as ts
        for step in ts.Checkpoint(every_s=1e-9).loop(range(40)):
            if step == 25 and os.path.exists("crash"):
                sys.exit(os.remove("crash") or 1)
            ts.step()
    """
    (tmp_path / "crash").touch()
    job = python(textwrap.dedent(code), cwd=tmp_path, retries=1)
    assert rows(lab.run(job, "dedicated").wait()).attempt.job == 2
    assert learned(lab, job) == [40]


@pytest.mark.parametrize(("loop", "steps"), [("tqdm.trange(100)", None), ("range(100)", 100)])
def test_runs_that_stop_early_teach_no_length_even_if_they_agree(lab, loop, steps):
    code = f"import sys, time, tqdm, tensorshare as ts\nfor n in {loop}:\n"
    code += "    n < 30 or sys.exit(); time.sleep(0.01); ts.step()"
    report = lab.run([python(code, name, steps=steps) for name in "ab"], "dedicated").wait()
    assert (rows(report).steps_done.tolist(), list(report.notes)) == ([30] * 2, [])
    assert rows(lab.run(python(code), "dedicated").wait()).steps.isna().job


def test_a_job_that_may_stop_early_teaches_no_length_to_one_that_may_not(lab):
    code = "import tensorshare as ts; ts.step(); ts.step()"
    assert rows(lab.run(python(code, stops_early=True), "dedicated").wait()).steps_done.job == 2
    assert rows(lab.run(python(code), "dedicated").wait()).steps.isna().job


def test_a_forecast_says_what_it_cannot_see_and_learns_that_from_a_whole_run(lab):
    code = """
        import time, tensorshare as ts
        for step in range(120):
            time.sleep(0.01 + (step == 110)), ts.step()
        time.sleep(1.5)
    """
    workload = profiled(lab, "job", step_s=0.01, startup_s=0.0).workload
    job = python(textwrap.dedent(code), steps=120, workload=workload)
    early = lab.forecast(job, "dedicated")
    assert "No whole run of job has been timed" in repr(early)
    assert early.to_frame().makespan_s[0] == pytest.approx(1.2, abs=0.3)
    run_s = rows(lab.run(job, "dedicated").wait()).run_s.job
    later = lab.forecast(job, "dedicated")
    assert "No whole run" not in repr(later)
    # Load can only lengthen the run, and the sleeps alone take 3.7 s.
    assert 3.2 < later.to_frame().makespan_s[0] < 1.2 * run_s
    lab.profile(job, seconds=0.2, refresh=True)  # The script may have changed.
    assert "No whole run" in repr(lab.forecast(job, "dedicated"))
