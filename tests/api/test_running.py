"""Real processes under a real supervisor."""

import os
import subprocess
import sys

import psutil
import pytest
from helpers import (
    STEPPER,
    alive,
    logged,
    process_of,
    python,
    records_with,
    rows,
    stepper,
    supervisor_of,
    until,
)

import tensorshare as ts
from tensorshare.runtime.store import Store


def overlap(run, a, b):
    first, second = logged(run, a), logged(run, b)
    return min(first["ended"], second["ended"]) - max(first["began"], second["began"])


@pytest.mark.quiet
def test_profile_predict_pair_run_and_learn(lab):
    jobs = [stepper("a", 300), stepper("b", 300)]
    assert set(lab.predict(jobs).to_frame().source) == {"unknown"}
    lab.profile(jobs, seconds=0.5)
    estimates = lab.predict(jobs).to_frame()
    assert list(zip(estimates.job, estimates.partner, strict=True)) == [("a", "b"), ("b", "a")]
    assert set(estimates.source) == {"predicted"}
    assert lab.select_pairs(jobs).pairs == [("a", "b")]

    run = lab.run(jobs)
    assert not run.finished
    report = run.wait()
    frame = rows(report)
    assert frame.state.tolist() == ["done", "done"]
    assert frame.exit_code.tolist() == [0, 0]
    assert frame.partners.tolist() == [["b"], ["a"]]
    assert frame.device.a.startswith("cpu:0, CPU core")
    assert frame.slowdown.between(1, 1.5).all()
    assert overlap(run, "a", "b") > 3
    assert report.coruns().predicted.tolist() == estimates.slowdown.tolist()
    assert set(ts.Lab(lab.path, ["cpu:0"]).predict(jobs).to_frame().source) == {"measured"}

    lab.profile(jobs[0], seconds=0.1, refresh=True)
    assert set(lab.predict(jobs).to_frame().source) == {"predicted"}
    assert len(run.status().coruns()) == 2


@pytest.mark.quiet
def test_busy_jobs_take_turns_unless_sharing_is_blind(lab):
    jobs = [stepper(name, 150, busy=0.01, wait=0, workload="busy", max_slowdown=1.1) for name in "ab"]
    lab.profile(jobs, seconds=0.5)
    pairs = lab.select_pairs(jobs)
    assert pairs.pairs == []
    assert "Sharing does not pay here" in repr(pairs)
    run = lab.run(jobs)
    frame = rows(run.wait())
    assert overlap(run, "a", "b") < 0
    assert frame.wait_s.b > frame.wait_s.a + 1
    run = lab.run(jobs, "blind")
    assert "over its limit" in repr(run.wait())
    assert overlap(run, "a", "b") > 0


@pytest.mark.quiet
def test_the_guard_puts_back_a_partner_that_turns_out_worse_than_its_profile(lab):
    tight = stepper("tight", 400, max_slowdown=1.3, busy=0.01, wait=0)
    liar = stepper("liar", 10**5, max_slowdown=10, real_busy=0.2)
    lab.profile([tight, liar], seconds=0.5)
    run = lab.run([tight, liar])
    until(lambda: rows(run).state.tight == "done", 60)
    assert "put back" in run.events().query("name == 'liar'").event.tolist()
    assert rows(run).put_back_s.liar > 1


def test_exit_codes_and_logs_are_kept_and_a_failure_spares_the_rest(lab):
    jobs = [
        python("import sys; print('out'); print('err', file=sys.stderr); sys.exit(3)", "three"),
        python("import os; os.kill(os.getpid(), 9)", "killed"),
        ts.Job("cd . && not-a-command", "typo"),
        python(r"import os; os.write(1, b'10%\r100%\n\xff')", "fine"),
    ]
    run = lab.run(jobs)
    frame = rows(run.wait())
    assert frame.state.tolist() == ["failed", "failed", "failed", "done"]
    assert frame.exit_code.tolist() == [3, -9, 127, 0]
    assert frame.error.three == "exited with code 3. Last output:\nout\nerr"
    assert frame.error.killed == "was killed by SIGKILL, with no output."
    assert "not-a-command" in frame.error.typo
    assert run.logs("fine") == "100%\n\ufffd"
    assert run.logs("three", lines=1) == "err"


def test_a_crash_beside_a_partner_names_it_and_leaves_it_unharmed(lab, tmp_path):
    crash = "until [ -e began ]; do sleep 0.05; done; echo 'loss is <NaN>'; exit 1"
    partner = "touch began; until [ -e go ]; do sleep 0.05; done"
    run = lab.run([ts.Job(crash, "crash", cwd=tmp_path), ts.Job(partner, "partner", cwd=tmp_path)], "blind")
    until(lambda: rows(run).state.crash == "failed")
    (tmp_path / "go").touch()
    report = run.wait()
    assert rows(report).state.tolist() == ["failed", "done"]
    assert "exited with code 1 beside partner" in repr(report)
    assert "loss is <NaN>" in repr(report)


def test_a_job_that_can_no_longer_start_fails_with_the_cause(lab, tmp_path):
    (tmp_path / "gone").mkdir()
    jobs = [ts.Job(["rmdir", tmp_path / "gone"], "remove"), ts.Job("true", "late", cwd=tmp_path / "gone")]
    late = rows(lab.run(jobs, "dedicated").wait()).loc["late"]
    assert late.state == "failed"
    assert "could not start" in late.error
    assert "gone" in late.error


def test_a_job_gets_its_folder_core_and_environment_and_no_secret_is_kept(lab, tmp_path, monkeypatch):
    first = lab.run(stepper("keeps the supervisor alive", 30))
    monkeypatch.setenv("SET_LATER", "later")
    code = """if True:
        import os, sys
        print(os.getcwd(), sorted(os.sched_getaffinity(0)), os.environ["SET_LATER"], len(os.environ["TOKEN"]))
        print(repr(os.environ["CUDA_VISIBLE_DEVICES"]), os.environ["OMP_NUM_THREADS"], sys.argv[1])
    """
    job = ts.Job([sys.executable, "-c", code, "$HOME; *"], "job", cwd=tmp_path, env={"TOKEN": "hunter2"})
    run, unstarted = lab.run(job), lab.run([stepper("long", 10**5), job], "dedicated")
    first.wait(), run.wait(), unstarted.cancel()
    assert run.logs("job") == f"{tmp_path} [{min(os.sched_getaffinity(0))}] later 7\n'' 1 $HOME; *"
    assert "hunter2" not in repr(job)
    assert not records_with(lab, b"hunter2")


def test_two_jobs_get_two_rendezvous_ports(lab, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "29500")
    run = lab.run([ts.Job("echo $MASTER_PORT $PET_MASTER_PORT", name) for name in "ab"], "blind")
    run.wait()
    (a, pet_a), (b, _) = (run.logs(name).split() for name in "ab")
    assert len({a, b, "29500"}) == 3
    assert a == pet_a


STUBBORN = """if True:
    import os, signal, time
    if os.fork() == 0:
        os.setsid()
        os.environ.clear()
        if os.fork() == 0:  # orphaned, in a session of its own, and deaf to SIGTERM
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print("pid", os.getpid())
            time.sleep(600)
        os._exit(0)
    time.sleep(600)
"""


def test_cancel_ends_the_whole_tree_and_only_then_frees_the_slot(lab):
    run = lab.run([python(STUBBORN, "stubborn"), stepper("next", 10**5), stepper("never")], "dedicated")
    orphan = process_of(run, "stubborn")
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.1)
    run.cancel("stubborn")
    assert not alive(orphan)
    following = process_of(run, "next")
    run.cancel()
    assert not alive(following)
    assert rows(run.wait()).state.tolist() == ["cancelled"] * 3
    assert run.logs("never") == ""
    events = run.events()
    assert list(zip(events.name, events.event, strict=True))[1:3] == [
        ("stubborn", "ended"),
        ("next", "started"),
    ]


def test_what_a_finished_job_leaves_behind_is_ended(lab):
    run = lab.run(ts.Job("sleep 600 & echo $!", "job"))
    assert rows(run.wait()).state.job == "done"
    assert not psutil.pid_exists(int(run.logs("job").split()[0]))


def test_a_run_outlives_its_client_and_the_supervisor_leaves_when_idle(lab, tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('the working folder must not shadow a library')")
    code = f"""if True:
        import sys
        sys.path.append(sys.path.pop(0))
        sys.modules.update(dict.fromkeys(["xgboost", "altair", "ipywidgets", "pandas", "torch"]))
        import os, tensorshare as ts
        lab = ts.Lab({str(lab.path)!r}, ["cpu:0"])
        job = ts.Job([sys.executable, {str(STEPPER)!r}], "job")
        jobs = [job, ts.Job(job.cmd, "twin")]
        print(lab.profile(job, seconds=0.1), lab.predict(jobs), lab.select_pairs(jobs), lab.run(job))
        os.killpg(0, 9)
    """
    client = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, start_new_session=True, check=False)
    assert client.returncode == -9
    until(lambda: not Store(lab.path).open_jobs())  # unlike a Run, this starts no supervisor
    supervisor = supervisor_of(lab)
    until(lambda: not alive(supervisor))
    [run] = lab.runs()
    assert rows(run).state.job == "done"
