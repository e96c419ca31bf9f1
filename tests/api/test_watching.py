"""What the panels ask of the API: usage, progress, histories, retries and the CSV export."""

import csv
import os

import pytest
from helpers import AWKWARD, process_of, profiled, python, rows, stepper, until
from hypothesis import given
from hypothesis import strategies as st

import tensorshare as ts
from tensorshare.core.history import MOST_POINTS, History
from tensorshare.core.records import Status

MIB = 2**20
FAILS_ONCE = "import os; print(os.getenv('KEY')); os.path.exists('tried') or (os.mkdir('tried'), exit(3))"


def usage(lab):
    return lab.usage(0.05).to_frame().set_index("device")


def test_our_part_of_a_gpu_is_told_from_other_peoples_or_said_to_be_unknown(fake_gpus, open_lab):
    card, other = {"uuid": "GPU-a", "used_mib": 5000, "busy_pct": 80}, {"uuid": "GPU-b", "used_mib": 700}
    fake_gpus([card, other])
    lab = open_lab("cuda:0")
    idle = usage(lab).loc["cuda:0"]
    assert (idle.busy_share, idle.our_busy_share, idle.memory_mib, idle.our_memory_mib) == (0.8, 0, 5000, 0)

    run = lab.run(stepper("ours", 10**5))
    ours, theirs = (process_of(run, "ours").pid, 2000 * MIB), (os.getpid(), 3000 * MIB)
    until(lambda: usage(lab).jobs["cuda:0"] == ["ours"])

    def our_part(**state):
        fake_gpus([card | state, other])
        return (
            usage(lab).loc["cuda:0", ["our_busy_share", "our_memory_mib"]].astype(float).fillna(-1).tolist()
        )

    assert our_part(processes=[ours]) == [0.8, 2000]
    assert our_part(processes=[ours, theirs], samples=[(ours[0], 10), (theirs[0], 30)]) == [0.2, 2000]
    assert our_part(processes=[ours, theirs]) == [-1, 2000]
    assert our_part(processes=[(ours[0], None)]) == [0.8, -1]
    assert our_part(processes=[theirs]) == [-1, -1]  # as in a container
    assert "cannot tell our jobs" in repr(lab.usage(0.05))


def test_a_gpu_that_is_lost_or_has_no_counter_never_reads_as_idle(fake_gpus, open_lab):
    cards = [{"uuid": f"GPU-{name}"} for name in "abc"]
    fake_gpus(cards)
    lab = open_lab(None)
    fake_gpus(
        [cards[0], cards[1] | {"errors": {"UtilizationRates": 3}}, cards[2] | {"errors": {"Handle": 15}}]
    )
    found = usage(lab)
    assert found.busy_share.isna().tolist() == found.our_busy_share.isna().tolist() == [False, True, True]
    assert "GPU is lost" in found.note["cuda:2"]


def test_memory_that_our_own_jobs_hold_does_not_count_against_the_next_batch(fake_gpus, open_lab):
    fake_gpus([{"uuid": "GPU-a", "total_mib": 10_000, "used_mib": 9000}])
    lab = open_lab(None)
    jobs = [profiled(lab, name, peak_memory_mib=3000.0) for name in "ab"]
    assert not lab.predict(jobs).to_frame().fits.any()
    fake_gpus([{"uuid": "GPU-a", "total_mib": 10_000, "used_mib": 1000}])
    process_of(lab.run(stepper("ours", 10**5, env={"FAKE_GPU_MIB": 8000})), "ours")
    assert lab.usage(0.01).to_frame().memory_mib[0] == 9000
    until(lambda: lab.predict(jobs).to_frame().fits.all())


def test_our_part_of_a_core_is_that_of_our_jobs(lab):
    assert usage(lab).our_busy_share["cpu:0"] == 0
    process_of(lab.run(stepper("ours", 10**5, busy=0.02, wait=0, mib=100)), "ours")
    until(lambda: (found := lab.usage().to_frame()).our_busy_share[0] > 0 and found.our_memory_mib[0] > 100)


def test_a_command_cannot_leave_the_booked_gpu(fake_gpus, open_lab):
    fake_gpus([{"uuid": "GPU-a"}, {"uuid": "GPU-b"}])
    job = ts.Job("echo 'CUDA_VISIBLE_DEVICES=1'; CUDA_VISIBLE_DEVICES=1 printenv CUDA_VISIBLE_DEVICES", "job")
    with pytest.warns(UserWarning, match="ignored"):
        run = open_lab("cuda:0").run(job)
    run.wait()
    assert run.logs("job").split() == ["CUDA_VISIBLE_DEVICES=1", "0"]


def test_progress_is_reported_and_raising_from_it_cancels(lab):
    jobs, seen = [stepper("quick", 3), stepper("slow", 10**5, wait=5)], []

    def progress(*report):
        seen.append(report)
        if report[2] == "Profiling slow":
            raise LookupError

    with pytest.raises(LookupError):
        lab.profile(jobs, progress=progress)
    assert seen[-1] == (1, 2, "Profiling slow")
    assert rows(lab.profiles(jobs)).index.tolist() == ["quick"]
    assert usage(lab).jobs["cpu:0"] == []
    with pytest.raises(ts.InputError, match="progress must be"):
        lab.profile(jobs, progress="yes")


def test_a_simulation_reports_each_job():
    seen = []
    ts.simulate(
        ts.synthetic_trace(3), ts.datasets.bundled(), progress=lambda *report: seen.append(report[:2])
    )
    assert seen == [(1, 3), (2, 3), (3, 3)]


@given(st.integers(1, 3000), st.floats(0.1, 100), st.data())
def test_a_history_is_bounded_and_keeps_its_peak_and_its_ends(count, every_s, data):
    history, peak = History(), data.draw(st.integers(1, count))
    for n in range(1, count + 1):
        history.add(Status(run_s=n * every_s, paused_s=n, projected_slowdown=2.0 if n == peak else 1.0))
    assert len(history.points) <= MOST_POINTS
    [peak_at_s] = [at_s for at_s, slowdown, _ in history.points if slowdown == 2]
    assert -0.01 <= peak_at_s - peak * every_s <= history.width_s + 0.01
    assert (history.points[0][2], history.points[-1][2]) == (1, count)


def test_the_time_left_counts_the_queue_and_is_unknown_without_a_length(lab):
    profiled(lab, "w", step_s=0.02, startup_s=0.0)
    run = lab.run([stepper(name, 50_000, workload="key of w") for name in "ab"], "dedicated")
    assert rows(run).left_s["b"] == pytest.approx(1000)
    report = run.status()
    assert report.left_s == pytest.approx(rows(report).left_s.sum())
    assert lab.run(stepper("c", workload="key of w", declare=False)).status().left_s is None


def test_a_failed_job_is_retried_in_its_row_with_its_env(lab, tmp_path):
    run = lab.run(
        [python(FAILS_ONCE, cwd=tmp_path, env={"KEY": "secret"}), python("pass", "fine")], "dedicated"
    )
    first = rows(run.wait()).loc["job"]
    with pytest.raises(ts.InputError, match="'fine' is done"):
        run.retry("fine")
    with pytest.raises(ts.InputError, match=r"had an env \(KEY\).*run.retry\(job\)"):
        ts.Lab(lab.path, "cpu:0").runs()[0].retry("job")
    lab.runs()[0].retry("job")
    second = rows(run.wait()).loc["job"]
    assert (first.state, first.attempt, second.state, second.attempt) == ("failed", 1, "done", 2)
    assert first.launch_s < first.end_s < second.launch_s < second.end_s
    assert run.logs("job") == "secret"


def test_another_notebook_can_retry_a_job_that_had_no_env(lab, tmp_path):
    lab.run(python(FAILS_ONCE, cwd=tmp_path)).wait()
    [run] = ts.Lab(lab.path, "cpu:0").runs()
    run.retry("job")
    assert rows(run.wait()).state.tolist() == ["done"]


def test_a_retry_brings_back_a_policy_that_the_store_has_forgotten(lab, tmp_path):
    def first_idle(view):
        idle = [device for device in view.devices if not device.jobs]
        return {job.id: ts.Placement(device.address) for job, device in zip(view.waiting, idle, strict=False)}

    run = lab.run(python(FAILS_ONCE, cwd=tmp_path), first_idle)
    until(lambda: run.finished and lab._store.run(run.id).own_policy is None)
    with pytest.raises(ts.InputError, match="no longer stored"):
        ts.Lab(lab.path, "cpu:0").runs()[0].retry("job")
    run.retry("job")
    assert rows(run.wait()).state.tolist() == ["done"]


def test_names_and_logs_stay_text_in_a_report_and_its_csv(lab, tmp_path):
    names = [AWKWARD, "'); DROP TABLE jobs; --", "+1", " @SUM(A1)", "-x", "a\r=1+1", "läuft"]
    jobs = [ts.Job("echo '<img src=log>'; echo =2+2; kill -9 $$", name) for name in names]
    report = lab.run(jobs, "dedicated").wait()
    assert rows(report).index.tolist() == names
    assert "&lt;img src=log&gt;" in report._repr_html_()
    for result in (lab.predict(jobs), lab.select_pairs(jobs), report):
        assert "&lt;img src=x" in result._repr_html_()
        assert "<img" not in result._repr_html_()
    report.to_csv(tmp_path / "run.csv")
    with (tmp_path / "run.csv").open(encoding="utf-8-sig", newline="") as file:
        saved = list(csv.DictReader(file))
    assert [row["name"] for row in saved] == [f"'{AWKWARD}", names[1], "'+1", "' @SUM(A1)", "'-x", *names[5:]]
    assert (saved[0]["exit_code"], saved[0]["steps"], saved[0]["partners"]) == ("-9", "", "")
