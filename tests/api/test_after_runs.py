"""A job can come after a sweep or another run, and name its parent's folder or the best job's."""

from functools import partial
from pathlib import Path

import pytest
from helpers import all_at_once, rows, until

import tensorshare as ts

TRAIN = "until [ -e go ]; do sleep 0.05; done; echo {x} > {out}/model; echo val_loss={x}; test {x} != 0"


def test_an_evaluation_gets_the_best_of_the_jobs_that_are_done(open_lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab = open_lab(folder="a lab", max_jobs_per_device=8)
    jobs = ts.sweep(TRAIN, {"x": [3, 0, 2]}, name="grid")
    inside = [
        ts.Job("cat {best:val_loss}/model", "best", after="grid"),
        ts.Job(["sh", "-c", 'cat "{parent}/model"'], "child", after=jobs[0]),
        ts.Job("true", "needs all", after="grid x=*"),
    ]
    first = lab.run([*jobs, *inside], all_at_once, name="first")
    read = partial(lambda file: Path(file).read_text(), "{best:val_loss:max}/model")
    second = lab.run([ts.Job(read, "worst", after=first), ts.Job("true", "needs all", after="first")])
    until(lambda: rows(second).reason["worst"] == "it comes after run 1")
    (tmp_path / "go").touch()
    assert second.result("worst") == "3\n"
    assert (first.logs("best"), first.logs("child")) == ("2", "3")
    assert "the best is grid x=2" in first.events().detail.tolist()
    for run in (first, second):
        assert "comes after grid x=0, which ended as failed" in rows(run.wait()).error["needs all"]
    again = first.rerun("best")
    again.wait()
    assert again.logs("best") == "2"


def test_a_job_after_its_own_run_waits_for_the_others_and_a_missing_metric_fails_it(lab):
    jobs = [
        ts.Job("echo acc=1", "a"),
        ts.Job("echo {best:f1}", "b", after="all"),
        ts.Job("true", "c", after="b"),
    ]
    report = rows(lab.run(jobs, name="all").wait())
    assert report.state.tolist() == ["done", "failed", "failed"]
    assert "no metric 'f1' so far. It has acc" in report.error["b"]


def test_what_could_never_be_filled_in_is_refused(lab):
    swept = ts.sweep("true", {"x": [1, 2]}, name="grid")
    cases = {
        "comes after 2 jobs": ts.Job("cat {parent}", after="grid"),
        "say by which metric": ts.Job("cat {best}", after="grid"),
        r"as in \{best:score:max\}": ts.Job("cat {best:score}", after="grid"),
        "It can name one best job": ts.Job("cat {best:loss} {best:acc}", after="grid"),
        "not a job of this run, a sweep or a run": ts.Job("true", after="gird"),
    }
    for words, job in cases.items():
        with pytest.raises(ts.InputError, match=words):
            lab.run([*swept, job])
    assert lab.runs() == []


def test_braces_that_are_the_commands_own_stay(lab):
    jobs = [ts.Job("out=1; echo ${out} {best} {parent}", "shell"), ts.Job("echo \"f'{out}'\"", "f-string")]
    (run := lab.run(jobs, all_at_once)).wait()
    assert (run.logs("shell"), run.logs("f-string")) == ("1 {best} {parent}", "f'{out}'")
