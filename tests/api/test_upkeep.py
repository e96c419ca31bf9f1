"""The history of a lab, the deletion of old runs, and the numbers that runs get."""

import sqlite3
import time
from datetime import datetime

import pytest
from helpers import AWKWARD, TESTS, rows, stepper, until

import tensorshare as ts
from tensorshare.core.records import Status
from tensorshare.runtime.store import Store

HOUR = 3600.0


def stored(lab, days_ago, *jobs):
    """Store a run that has ended. Each job is a command, its start and length in hours, and more status."""
    store, at = Store(lab.path), time.time() - 86400 * days_ago
    run = store.add_run(at, "tensorshare", lab._devices, None, None)
    for command, start_h, length_h, more in jobs:
        job = store.add_job(run, ts.Job(command), at, None, ())
        times = {"queued_s": start_h * HOUR, "wait_s": start_h * HOUR, "run_s": length_h * HOUR}
        store.set_status(job, Status(**{"state": "done", "device": lab._devices[0].address} | times | more))
        store.add_event(job, at + (start_h + length_h) * HOUR, "ended", "")
        (lab.path / "jobs" / str(job)).mkdir(parents=True)
        (lab.path / "jobs" / str(job) / "output.log").write_bytes(b"x" * 2**20)
    return run


def test_the_history_counts_what_sharing_saved_or_lost_and_admits_what_it_cannot_tell(lab):
    def beside(slowdown, **more):
        return {"partners": ("other",), "slowdown": slowdown, **more}

    assert (repr(lab.history()).splitlines()[0], len(lab.history().to_frame())) == ("No runs", 0)
    stored(lab, 9, ("a", 0, 2.5, beside(1.25)), ("b", 0, 2.5, beside(1.25)), ("c", 2.5, 1, {}))
    stored(lab, 8, ("a", 0, 3, beside(3.0)), ("b", 0, 3, beside(3.0, state="failed")))
    stored(lab, 7, ("a", 0, 1, beside(None)), (AWKWARD, 0, 1, beside(None)))
    stored(lab, 6, ("a", 0, 2, beside(1.0)))  # These two runs share the device with each other.
    stored(lab, 6, ("b", 1, 1, beside(1.0)))
    history = lab.history()
    frame = history.to_frame().set_index("run").sort_index()
    assert frame.gpu_hours.tolist() == pytest.approx([3.5, 3, 1, 1.5, 0.5], abs=0.01)
    assert frame.gpu_hours_saved.fillna(99).tolist() == pytest.approx([1.5, -1, 99, 0.5, 0.5], abs=0.01)
    assert (frame.outcome[1], frame.outcome[2], frame.jobs[2]) == ("done", "failed", "1 done, 1 failed")
    assert (frame.commands[1], frame.command[1]) == (["a", "b", "c"], "a (and 2 more)")
    assert (datetime.now() - frame.date[1]).total_seconds() == pytest.approx(9 * 86400, abs=2 * HOUR)
    assert history.notes == ["No saving is counted for 2 jobs whose slowdown is unknown."]
    stored(lab, 1, (AWKWARD, 0, 1, {}))
    assert "<img" not in lab.history()._repr_html_()


def test_the_history_shows_the_output_folders_slot_as_it_was_written(lab):
    lab.run(ts.Job(["echo", "{out}"])).wait()
    assert lab.history().to_frame().command[0] == "echo '{out}'"


def test_clean_only_tells_until_it_is_told_to_delete(lab):
    old = stored(lab, 40, ("a", 0, 1, {}), ("b", 1, 1, {}))
    stored(lab, 40, ("ended lately", 0, 24 * 35, {}))
    stored(lab, 50, ("never ended", 0, 1, {"state": "queued"}))
    handle, told = lab.runs()[0], lab.clean()
    assert (told.to_frame().run.tolist(), told.size_mib, told.deleted) == ([old], 2.0, False)
    assert "output folders" in repr(told)
    assert len(lab.runs()) == 3
    assert len(list(lab.path.glob("jobs/*/output.log"))) == 4
    assert repr(lab.clean(delete=True)).startswith("Deleted 1 run that ended over 30 days ago: 2.0 MiB")
    assert [run.id for run in lab.runs()] == [2, 3]
    assert sorted(path.parent.name for path in lab.path.rglob("output.log")) == ["3", "4"]
    for call in (handle.status, lambda: handle.logs("a")):
        with pytest.raises(ts.InputError, match="Run 1 is gone"):
            call()
    assert lab.clean(0, delete=True).to_frame().run.tolist() == [2]


@pytest.mark.parametrize("days", [-1, float("nan"), "7", None, True])
def test_clean_refuses_an_age_that_is_no_number_of_days(lab, days):
    with pytest.raises(ts.InputError, match="older_than_days"):
        lab.clean(days, delete=True)


def test_clean_follows_no_link_out_of_the_lab(lab, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "output.log").write_text("mine")
    stored(lab, 40, ("a", 0, 1, {}), ("b", 1, 1, {}))
    (lab.path / "jobs/1/data").symlink_to(outside)
    (lab.path / "jobs/1/locked").mkdir()
    (lab.path / "jobs/1/locked/file").touch()
    (lab.path / "jobs/1/locked").chmod(0o500)
    (lab.path / "jobs/2").rename(tmp_path / "moved")
    (lab.path / "jobs/2").symlink_to(tmp_path / "moved")
    assert lab.clean(delete=True).size_mib == pytest.approx(1.0, abs=0.01)
    assert [*(lab.path / "jobs").iterdir(), *lab.path.glob("*trash*")] == []
    stored(lab, 40, ("c", 0, 1, {}))
    (lab.path / "jobs").rename(tmp_path / "disk")
    (lab.path / "jobs").symlink_to(tmp_path / "disk")
    assert "is a link" in repr(lab.clean(delete=True))
    assert all((tmp_path / folder / "output.log").exists() for folder in ("outside", "moved", "disk/3"))


def test_dry_runs_take_no_number_and_clean_keeps_numbers_and_all_that_was_learned(lab):
    job = stepper("job", 60, declare=False, wait=0.005)
    lab.profile(job, seconds=0.2, progress=False)
    first = lab.run(job, "dedicated")
    assert (first.id, rows(first.wait(60)).state.job) == (1, "done")
    assert lab.history().to_frame()[["run", "gpu_hours_saved"]].to_numpy().tolist() == [[1, 0]]
    profile = lab.profiles(job).cells()
    assert "1 run and 1 dry run" in repr(lab.clean(0, delete=True))
    assert (lab.runs(), lab.profiles(job).cells()) == ([], profile)
    lab.drain("cpu:0")
    again = lab.run(job, "dedicated")
    assert (again.id, rows(again).steps.job) == (2, 60)
    assert [path.name for path in lab.path.glob("jobs/*")] == ["3"]


def test_a_released_store_keeps_its_numbers_and_its_measurements_through_a_clean(open_lab, tmp_path):
    (tmp_path / "lab").mkdir()
    with sqlite3.connect(tmp_path / "lab" / "lab.sqlite") as db:
        db.executescript((TESTS / "data/store-v1.sql").read_text())
        db.execute("UPDATE events SET at = 0")
    db.close()
    lab = open_lab()
    store, history = lab._store, lab.history().to_frame()
    assert (history.run.tolist(), history.jobs[1]) == ([3, 2], "2 done, 2 failed")
    assert history.gpu_hours_saved[1] > 0
    learned = (
        store.past.lengths("w", 3),
        store.measurements.predictor().measured("CPU core"),
        store.measurements.paces("CPU core"),
    )
    assert all(learned)
    assert lab.clean(delete=True).to_frame().run.tolist() == [2, 3]
    assert (
        store.past.lengths("w", 3),
        store.measurements.predictor().measured("CPU core"),
        store.measurements.paces("CPU core"),
    ) == learned
    run = lab.run(ts.Job("true"))
    until(lambda: run.finished)
    assert (run.id, [job.id for job in store.jobs(run.id)], store.db.faults()) == (4, [8], [])
