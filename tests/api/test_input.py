"""Bad input gets an error that names the cause, and loses nothing."""

import dataclasses
import math
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy
import pytest
from helpers import TESTS, python

import tensorshare as ts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_slowdown": 0.9}, "max_slowdown must be a number of at least 1, not 0.9"),
        ({"max_slowdown": math.nan}, "max_slowdown"),
        ({"max_slowdown": "1.3"}, "max_slowdown"),
        ({"max_slowdown": None}, "max_slowdown"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": math.inf}, "steps must be a whole number"),
        ({"name": " "}, "name"),
        ({"workload": 3}, "workload"),
        ({"cmd": ""}, "command is empty"),
        ({"cmd": []}, "command is empty"),
        ({"cmd": None}, "command takes text"),
        ({"cmd": "a\0b"}, "NUL"),
        ({"env": ["A=1"]}, "env must map"),
        ({"env": {"A": None}}, "env takes text"),
        ({"env": {"A=": "1"}}, "cannot name a variable"),
    ],
)
def test_a_bad_job_is_refused(arguments, message):
    with pytest.raises(ts.InputError, match=message):
        ts.Job(**{"cmd": "true"} | arguments)


def test_paths_and_numbers_are_taken_as_users_write_them():
    job = ts.Job(["python", Path("a b.py"), 3], steps=1e3, max_slowdown=numpy.float32(2), env={"SEED": 1})
    assert (job.cmd, job.name) == (("python", "a b.py", "3"), "python 'a b.py' 3")
    assert (job.steps, job.max_slowdown, job.env) == (1000, 2.0, {"SEED": "1"})
    assert dataclasses.replace(job, max_slowdown=1.1).cmd == job.cmd


def test_a_profile_is_keyed_by_what_runs_and_not_by_name_or_limit():
    key = ts.Job("a").profile_key
    assert ts.Job("a", "other", 2, 10).profile_key == key
    assert key not in {
        j.profile_key for j in (ts.Job("b"), ts.Job("a", cwd="/"), ts.Job("a", env={"X": "1"}))
    }


@pytest.mark.parametrize("method", ["profile", "predict", "select_pairs", "run"])
def test_duplicate_names_and_bare_commands_are_refused(lab, method):
    with pytest.raises(ts.InputError, match="Duplicate job names: 'a'"):
        getattr(lab, method)([ts.Job("true", "a"), ts.Job("false", "a")])
    with pytest.raises(ts.InputError, match=r"ts\.Job"):
        getattr(lab, method)(["python train.py"])


@pytest.mark.parametrize("method", ["profile", "run"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (ts.Job("pyhton train.py", "bad"), "'bad': no such command: 'pyhton'"),
        (ts.Job(["./missing.sh"], "bad"), "no such command: './missing.sh'"),
        (ts.Job(["python train.py"], "bad"), "each word separately"),
        (ts.Job("helpers.py", "bad", cwd=TESTS), "try 'python helpers.py'"),
        (ts.Job("true", "bad", cwd="/no/such/place"), "no such folder"),
    ],
)
def test_a_job_that_cannot_start_is_refused_before_any_is_queued(lab, method, bad, message):
    with pytest.raises(ts.InputError, match=message):
        getattr(lab, method)([python("pass"), bad])
    assert not (lab.path / "jobs").exists()


@pytest.mark.parametrize("devices", [["cuda:99"], ["cpu:9999"], ["tpu:0"], [0], "cpu:-1"])
def test_an_unknown_device_is_refused_with_those_that_exist(tmp_path, devices):
    with pytest.raises(ts.DeviceError, match=r"Unknown device .* This machine has .*cpu:0"):
        ts.Lab(tmp_path / "lab", devices)
    assert not (tmp_path / "lab").exists()


def test_other_bad_arguments(lab):
    with pytest.raises(ts.DeviceError, match="twice"):
        ts.Lab(lab.path, ["cpu:0", "cpu"])
    with pytest.raises(
        ts.InputError, match=r"Unknown policy 'fast'\. Choose from: tensorshare, dedicated, blind"
    ):
        lab.run([], policy="fast")
    with pytest.raises(ts.InputError, match="seconds"):
        lab.profile([], seconds=0)
    with pytest.raises(ts.InputError, match="no job named 'x'"):
        lab.run([]).logs("x")
    with pytest.raises(ts.InputError, match="limit is 1,000"):
        lab.predict([ts.Job("true", str(n)) for n in range(1001)])
    with pytest.raises(ts.InputError, match=r"Unknown argument 'hide'\. The options are .*hide_lengths"):
        ts.compare(ts.synthetic_trace(2), ts.datasets.bundled(), hide=True)
    with pytest.raises(ts.InputError, match="lab's folder"):
        ts.Lab(sys.executable, ["cpu:0"])


def test_no_jobs_give_empty_results_with_their_columns(lab):
    assert lab.profile([]).to_frame().step_s.empty
    assert lab.predict([]).to_frame().upper.empty
    assert lab.select_pairs([]).to_frame().reason.empty
    assert lab.run([]).wait().to_frame().slowdown.empty


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("PRAGMA user_version = 99", "schema version 99"),
        ("CREATE TABLE mine (x)", "another program's"),
        (None, "not a database"),
    ],
)
def test_a_store_that_cannot_be_read_is_refused_and_left_as_it_is(tmp_path, sql, message):
    file = tmp_path / "lab.sqlite"
    if sql:
        with closing(sqlite3.connect(file)) as db:
            db.execute(sql)
    else:
        file.write_text("notes, " * 100)
    before = file.read_bytes()
    with pytest.raises(ts.TensorShareError, match=message):
        ts.Lab(tmp_path, ["cpu:0"])
    assert file.read_bytes() == before


def test_the_default_folder_is_the_users_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    path = ts.Lab(devices=["cpu:0"]).path
    assert path.parent == tmp_path / "tensorshare"
    assert path.stat().st_mode & 0o777 == 0o700
