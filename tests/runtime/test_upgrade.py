"""A lab that the last release left in mid-run opens whole and carries on, once the package is upgraded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import STEPPER, TESTS, alive, rows, supervisor_of, until

import tensorshare as ts
from tensorshare.core.released import unpickle

RELEASE = "ed6f3e6"


@pytest.fixture
def installed(tmp_path, request):
    """Return the path of a package that is a release, until the test points it at this checkout."""
    release = getattr(request, "param", RELEASE)
    archive = subprocess.run(
        ["git", "archive", release, "tensorshare"], cwd=TESTS.parent, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"needs the commit {release} in the git history")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    (tmp_path / "site").mkdir()
    (link := tmp_path / "site" / "tensorshare").symlink_to(tmp_path / "tensorshare")
    return link


def test_a_lab_with_a_service_several_workers_a_suspended_job_and_a_policy_carries_on(
    installed, fake_gpus, open_lab, tmp_path
):
    fake_gpus([{"uuid": f"GPU-{n}", "bus": n} for n in range(6)])
    (tmp_path / "orders").write_text("1")
    env = os.environ | {"PYTHONPATH": f"{installed.parent}{os.pathsep}{TESTS / 'fakes'}"}
    script = [sys.executable, TESTS / "scripts/released_lab.py", tmp_path]
    left = subprocess.run(script, env=env, cwd=tmp_path, timeout=150)
    installed.unlink()
    installed.symlink_to(Path(ts.__file__).parent)

    lab = open_lab(None)  # The fixture ends the lab's jobs, should the test fail.
    assert left.returncode == 0
    served, run = lab.runs()
    before, windows = rows(run), served.status().services().windows_met[0]
    assert before.state.tolist() == ["suspended", "running", "running", "queued"]

    # The release's supervisor is still at work, and starts a keeper of ours.
    supervisor = supervisor_of(lab)
    assert "tensorshare.supervisor" in supervisor.cmdline()
    run.resume("suspended")
    until(lambda: rows(run).steps_done.suspended > before.steps_done.suspended + 5, 60)
    assert alive(supervisor)

    # It could not read a new run, so one of ours takes its place.
    assert rows(lab.run(ts.Job("true", "new")).wait(60)).state.new == "done"
    assert not alive(supervisor)
    assert "Traceback" not in (lab.path / "supervisor.log").read_text()

    # One of the release's keepers starts a supervisor of ours, which adopts every job.
    (supervisor := supervisor_of(lab)).kill()
    until(lambda: not alive(supervisor))
    (tmp_path / "end-first").touch()
    until(lambda: (lab.path / "supervisor.lock").read_text() not in ("", str(supervisor.pid)))
    until(lambda: (rows(run).steps_done[:2] > before.steps_done[:2] + 30).all(), 60)
    until(lambda: served.status().services().windows_met[0] > windows + 4)
    for name in ("end-suspended", "end-ranks"):
        (tmp_path / name).touch()
    (tmp_path / "next").write_text("end")
    (tmp_path / "next").replace(tmp_path / "orders")

    report = run.wait(60)
    after = rows(report)
    assert (after.error.tolist(), set(after.state), set(after.attempt)) == ([""] * 4, {"done"}, {1})
    assert after.suspensions.tolist() == [1, 0, 0, 0]
    assert report.stays().name.tolist() == ["suspended", "suspended", "ranks", "ranks", "first", "later"]
    assert rows(served.wait(60)).state.service == "done"


SWEEP = """
import sys, tensorshare as ts
command = [sys.executable, sys.argv[1], "--until", "go"]
ts.Lab("lab", "cpu:0", max_jobs_per_device=2).run([ts.Job(command, n, 9, workload="w") for n in "abc"])
"""


@pytest.mark.parametrize("installed", ["b56bbcc"], indirect=True)
def test_a_pair_that_a_supervisor_of_store_2_started_is_adopted(installed, open_lab, tmp_path):
    env = os.environ | {"PYTHONPATH": str(installed.parent)}
    subprocess.run([sys.executable, "-c", SWEEP, STEPPER], env=env, cwd=tmp_path, check=True)
    until((tmp_path / "lab/jobs/2/began").exists, 60)
    installed.unlink()
    installed.symlink_to(Path(ts.__file__).parent)
    lab = open_lab()
    [run], later = lab.runs(), lab.run(ts.Job("true", "later"))
    until(lambda: rows(run).steps_done.b > 20, 60)
    (supervisor := supervisor_of(lab)).kill()
    until(lambda: not alive(supervisor))
    until(lambda: rows(run).reason.c == "max_jobs_per_device is 2", 60)
    (tmp_path / "go").touch()
    assert rows(run.wait(60))[["state", "attempt"]].to_numpy().tolist() == [["done", 1]] * 3
    assert rows(later.wait(60)).state.later == "done"
    assert "Traceback" not in (lab.path / "supervisor.log").read_text()


HELD_BY_A_POLICY = """
import pickle, sys, tensorshare as ts
table = ts.datasets.bundled()
model = ts.fit(table.hold_out(table.families[table.jobs[0]], []), "completion")
sys.stdout.buffer.write(pickle.dumps((model, model.predict().to_frame().upper.tolist(), ts.Job("true"))))
"""


def test_a_model_and_a_job_that_the_release_pickled_are_as_they_were(installed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = os.environ | {"PYTHONPATH": str(installed.parent)}
    model, bounds, job = unpickle(subprocess.check_output([sys.executable, "-c", HELD_BY_A_POLICY], env=env))
    assert model.predict().to_frame().upper.tolist() == pytest.approx(bounds, nan_ok=True)
    assert ts.fit(model.table, "completion").predict().to_frame().upper.tolist() != pytest.approx(
        bounds, nan_ok=True
    )
    assert job == ts.Job("true")


def test_the_releases_supervisor_is_replaced_for_a_request_that_it_would_ignore(
    installed, open_lab, tmp_path
):
    job = "echo pid $$; until [ -e go ]; do sleep 0.05; done"
    code = f"import tensorshare as ts; ts.Lab('lab', 'cpu:0').run(ts.Job({job!r}, 'a'))"
    env = os.environ | {"PYTHONPATH": str(installed.parent)}
    subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, check=True)
    until((tmp_path / "lab/jobs/1/began").exists)
    lab = open_lab()
    [run], supervisor = lab.runs(), supervisor_of(lab)
    until(lambda: rows(run).state.a == "running")
    assert not lab.drain("cpu:0").free
    assert not alive(supervisor)
    (tmp_path / "go").touch()
    assert rows(run.wait(60)).loc["a", ["state", "attempt"]].tolist() == ["done", 1]
