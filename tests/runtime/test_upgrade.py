"""What a release has stored opens whole, and an upgrade loses nothing of a lab that is at work."""

import io
import os
import pickle
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from helpers import TESTS, alive, process_of, rows, supervisor_of, until

import tensorshare as ts
from tensorshare.core.files import try_lock
from tensorshare.runtime import protocol
from tensorshare.runtime.store import Store, database
from tensorshare.runtime.store.pickles import _Unpickler, unpickle

PACKAGE = Path(ts.__file__).parent


@pytest.fixture(scope="module", params=["ed6f3e6", "b56bbcc"])
def release(request, tmp_path_factory):
    """Return the package of each release in turn."""
    command = ["git", "archive", request.param, "tensorshare"]
    if (archive := subprocess.run(command, cwd=TESTS.parent, capture_output=True)).returncode:
        pytest.skip(f"needs the commit {request.param} in the git history")
    subprocess.run(["tar", "-x"], cwd=(folder := tmp_path_factory.mktemp("release")), input=archive.stdout)
    return folder / "tensorshare"


def run_script(name, site, cwd):
    env = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.check_output([sys.executable, TESTS / "scripts" / name], env=env, cwd=cwd, timeout=150)


def version_of(lab):
    with closing(sqlite3.connect(lab / "lab.sqlite")) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def refusal(lab):
    """Return why a lab cannot be opened, or "" if it can."""
    try:
        Store(lab)
    except ts.TensorShareError as error:
        return str(error)
    return ""


@pytest.fixture
def no_patience(monkeypatch):
    monkeypatch.setattr(database, "_EXITING_S", 0.0)


@pytest.fixture
def site(tmp_path):
    """Return a folder to install a package in. Its lab's supervisor and jobs end with the test."""
    (tmp_path / "site").mkdir()
    yield tmp_path / "site"
    for name in ("suspended", "running", "timed"):
        (tmp_path / f"end-{name}").touch()
    with suppress(OSError, ValueError, psutil.Error):
        supervisor = psutil.Process(int((tmp_path / "lab/supervisor.lock").read_text()))
        if str(tmp_path / "lab") in supervisor.cmdline():
            supervisor.kill()


@pytest.mark.usefixtures("no_patience")
def test_a_released_lab_with_a_waiting_and_a_suspended_job_carries_on(release, site, open_lab, tmp_path):
    (installed := site / "tensorshare").symlink_to(release)
    run_script("released_lab.py", site, tmp_path)
    installed.unlink()
    installed.symlink_to(PACKAGE)

    # The lab is left alone for as long as the release's processes are at work, and the user is told why.
    version = version_of(folder := tmp_path / "lab")
    supervisor, keeper = (psutil.Process(int(pid)) for pid in re.findall(r"`kill (\d+)`", refusal(folder)))
    assert str(folder / "jobs/3") in keeper.cmdline()
    supervisor.terminate()
    until(lambda: "supervisor" not in refusal(folder).replace(str(folder), ""))
    assert "Wait for job 'running' to end" in refusal(folder)
    assert version_of(folder) == version < protocol.PROTOCOL
    (tmp_path / "end-running").touch()
    until(lambda: not refusal(folder))

    lab = open_lab()
    run, last = lab.runs()
    before = rows(run).loc["suspended"]
    assert before.state == "suspended"
    (tmp_path / "end-suspended").touch()
    run.resume("suspended")
    after = rows(run.wait(120))
    assert after[["state", "attempt", "error"]].to_numpy().tolist() == [["done", 1, ""]] * 3
    assert after.suspensions.tolist() == [1, 0, 0]
    assert after.steps_done.suspended >= before.steps_done > 20  # Started afresh, it would take 9 steps.
    assert after.steps_done.waiting == 5
    assert rows(last.wait(120)).state["last"] == "done"
    if version > 1:
        assert last.result("last") == 42
    until(lambda: not lab._store.open_count(), 120)
    meter = lab._store.job_with_id(5)
    assert (meter.name, meter.status.state, meter.status.error) == ("meter", "done", "")
    assert "Traceback" not in (folder / "supervisor.log").read_text()


def test_all_that_a_released_policy_could_have_pickled_still_loads(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths, held = pickle.loads(run_script("released_names.py", release.parent, tmp_path))
    assert {"Lab", "Run", "Report", "Model", "Simulation", "match"} <= {name for _, name in paths}
    missing = set(paths)
    for path in paths:
        with suppress(ImportError, AttributeError):
            _Unpickler(io.BytesIO()).find_class(*path)
            missing.remove(path)
    assert not missing
    model, estimates, bounds, records = unpickle(held)
    for each in (model.predict(), estimates):
        assert each.to_frame().upper.tolist() == pytest.approx(bounds, nan_ok=True)
    assert records == [ts.Job("true"), ts.Objective(0.1), ts.Placement("a")]


def test_an_upgrade_under_a_supervisor_leaves_waiting_jobs_to_its_successor(site, lab, tmp_path, monkeypatch):
    shutil.copytree(PACKAGE, runtime := site / "tensorshare", symlinks=True)
    runtime /= "runtime"
    monkeypatch.syspath_prepend(site)  # The supervisor is started from the copy.
    first = ts.Job("echo pid $$; until [ -e end-running ]; do sleep 0.05; done", "first", cwd=tmp_path)
    run = lab.run([first, ts.Job("true", "second")], "dedicated")
    process_of(run, "first")
    supervisor, store, text = supervisor_of(lab), Store(lab.path), (runtime / "protocol.py").read_text()

    (runtime / "protocol.py").unlink()  # pip first takes the old files away.
    until(lambda: protocol.UPGRADED in store.waits.holds().values())
    with (runtime / "store/schema.py").open("a") as schema:
        print(f"MIGRATIONS[{protocol.PROTOCOL}] = ()", file=schema)
    newer = re.sub(r"(?m)^PROTOCOL = \d+", f"PROTOCOL = {protocol.PROTOCOL + 1}", text)
    (runtime / "protocol.py").write_text(newer)
    (tmp_path / "end-running").touch()
    until(lambda: not store.open_count(), 60)
    assert [(job.status.state, job.attempt) for job in store.jobs(run.id)] == [("done", 1)] * 2
    assert version_of(lab.path) == protocol.PROTOCOL + 1
    until(lambda: not alive(supervisor))
    with pytest.raises(ts.TensorShareError, match="restart this program"):
        lab.run(ts.Job("true"))


def stored(folder, version, *statements):
    """Make a lab's store from the sample of a released schema."""
    with closing(sqlite3.connect(folder / "lab.sqlite")) as db:
        db.executescript(";".join([(TESTS / f"data/store-v{version}.sql").read_text(), *statements]))


@pytest.mark.usefixtures("no_patience")
def test_a_job_that_a_release_has_suspended_in_memory_is_not_waited_for_in_vain(tmp_path):
    stored(tmp_path, 2, "UPDATE jobs SET state = 'suspended' WHERE id = 1")
    (job := tmp_path / "jobs/1").mkdir(parents=True)
    (job / "parked").touch()
    lock = try_lock(job / "keeper.lock")
    assert f"let it finish with `rm {job}/leave`" in refusal(tmp_path)
    os.close(lock)
    assert (refusal(tmp_path), version_of(tmp_path)) == ("", protocol.PROTOCOL)


def test_a_stored_lab_of_schema_1_opens_whole(tmp_path):
    stored(tmp_path, 1)
    run, served = ts.Lab(tmp_path, "cpu:0").runs()
    assert served.status().services().windows_met[0] == served.status().latencies().latency_s.count() > 0
    report, predictor = run.status(), Store(tmp_path).measurements.predictor()
    frame = rows(report)
    assert frame.state.to_dict() == {"a": "done", "b": "done", "dropped": "failed", "flaky": "failed"}
    assert (frame.partners.a, frame.attempt.flaky, frame.steps_done.b) == (["b"], 2, 200)
    assert frame.error.flaky.endswith("loss is <NaN>")
    assert len(report.history("a")) > 3
    assert report.coruns().slowdown.notna().tolist() == [True, True]
    assert {"started", "ended", "retried"} <= set(run.events().event)
    assert predictor.profile("CPU core", "w").step_s == pytest.approx(0.022, abs=0.005)
    assert predictor.measured("CPU core").keys() == {("w", "w")}
    assert run._store.described(run._store.job(run.id, "dropped").id)[0].after == ("flaky",)
    assert version_of(tmp_path) == protocol.PROTOCOL


def test_a_stored_lab_of_schema_2_opens_whole(tmp_path):
    memory = '{"jobs":2,"reason":"memory: 9 of 8 GiB","passing":false,"looser_limit":null}'
    stored(tmp_path, 2, f"INSERT INTO bottlenecks VALUES (1, 'CPU-1', 0, '{memory}')")
    [run] = ts.Lab(tmp_path, "cpu:0").runs()
    report, store, kind = run.status(), Store(tmp_path), "CPU core (AMD EPYC)"
    frame = rows(report)
    assert frame[["state", "steps_done", "put_back_s"]].to_numpy().tolist() == [["done", 600, 0]] * 5
    assert (frame.partners["seed 4"], frame.slowdown.round(2)["seed 4"]) == (["seed 2", "seed 3"], 1.04)
    assert report.group_notes == [
        "cpu:0: up to 3 jobs at once. At 3 jobs, the next one waited: max_jobs_per_device is 3."
    ]
    assert [refusal.cause for refusal in store.waits.refusals(1)["CPU-1"]] == ["memory"]
    assert (len(run.events()), store.measurements.predictor().timed_size(kind, "w")) == (16, 3)
    assert not store.measurements.predictor().profile(kind, "w").own_clock
    assert version_of(tmp_path) == protocol.PROTOCOL
