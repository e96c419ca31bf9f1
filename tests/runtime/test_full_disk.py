"""A full disk loses nothing in silence. The disk is a small tmpfs in a mount namespace of its own."""

import itertools
import json
import os
import resource
import shutil
import subprocess
import sys

import pytest
from helpers import TESTS, rows

import tensorshare as ts
from tensorshare.runtime.keeper.folder import JobFolder, Setup, Stop
from tensorshare.runtime.keeper.launch import prepare
from tensorshare.runtime.keeper.process import JobProcess
from tensorshare.runtime.protocol import PROTOCOL


def on_small_disk(folder, *command):
    mounting = 'mount -t tmpfs -o size=48m disk "$0" && cd "$0" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", mounting, folder]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    env = os.environ | {"TENSORSHARE_BOOKINGS": str(folder / "bookings")}
    return subprocess.check_output([*prefix, sys.executable, *command], text=True, env=env, timeout=200)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return json.loads(on_small_disk(tmp_path_factory.mktemp("disk"), TESTS / "scripts" / "full_disk.py"))


def notes_on(seen, name):
    return " ".join(note for note in seen["notes"] if note.startswith(name))


def test_logged_and_printed_metrics_and_a_returned_value_are_all_there_once_there_is_room(seen):
    assert [seen["after"][name] for name in ("logs", "prints", "returns")] == ["done"] * 3
    assert (seen["losses"]["logs"], seen["losses"]["prints"]) == (list(range(400)), list(range(2000)))
    assert seen["returned"] == 50_000
    assert "lost" not in notes_on(seen, "prints") + notes_on(seen, "logs")


def test_status_shows_which_jobs_have_ended_and_why_the_others_have_not(seen):
    ended = {name: state for name, state in seen["full"].items() if state != "running"}
    assert ended == {"prints": "done", "floods": "failed", "leaves": "done"}
    for words in ("2 done", "its disk is full", "wait for room"):
        assert words in seen["status"]
    assert any("cannot end until the lab's disk has room" in text for text in seen["warned"])


def test_what_is_lost_is_named(seen):
    assert "while the lab's disk was full" in notes_on(seen, "floods")
    assert "may have lost output" in notes_on(seen, "floods")
    assert "has lost its last results" in notes_on(seen, "leaves")


def test_a_job_can_be_cancelled_on_a_full_disk(seen):
    assert (seen["cancelled"], seen["after"]["sleeps"]) == ([["sleeps"], "cancelled"], "cancelled")


def write_to_full_disk(*_):
    with open("/dev/full", "wb", buffering=0) as file:  # noqa: PTH123
        file.write(b"x")


@pytest.fixture
def prepared(tmp_path):
    (folder := JobFolder.of(tmp_path, 1)).prepare(prepare(ts.Job("true"), dry_run=False))
    folder.write_control(0.0, 0.0, Stop.NO)
    return folder


def test_a_start_that_found_no_room_is_no_failure_though_there_is_room_again_at_once(prepared):
    (job := JobProcess(prepared)).start(["cpu:0"], write_to_full_disk)
    assert job.poll(0.0, False).exit.never_began


@pytest.mark.parametrize("writer", ["main.Isolator", "main.Journal._append"])
def test_nor_is_one_in_which_the_keeper_or_the_jobs_own_process_found_none(prepared, writer):
    code = f"""import sys
from tensorshare.runtime.keeper import main
{writer} = lambda *_: open("/dev/full", "wb", buffering=0).write(b"x")
main.main(*sys.argv[1:])"""
    setup = json.dumps(Setup([({}, [])], "", None, [], "", None))
    subprocess.run([sys.executable, "-c", code, prepared.path, str(PROTOCOL), setup], check=True)
    assert prepared.read_exit().never_began


def test_a_suspension_is_refused_by_lasting_news_of_a_full_disk_but_not_by_stale_news(lab, monkeypatch):
    run = lab.run([ts.Job("sleep 99", "first"), *(ts.Job("true", name, after="first") for name in "ab")])
    told = iter(["It is full."])
    monkeypatch.setattr(run._handle, "store_trouble", lambda: next(told, ""))
    run.suspend("a")
    assert rows(run).state.a == "suspended"
    told = itertools.repeat("It is full.")
    monkeypatch.setattr(lab._store.requests, "place", lambda *_: None)
    with pytest.raises(ts.TensorShareError, match="It is full"):
        run.suspend("b")


LOGGERS = """if True:
    import contextlib, os, json
    os.environ["TENSORSHARE_JOB_DIR"] = os.getcwd()
    from tensorshare.hook import _tensorshare_loggers as loggers, _tensorshare_saving as saving
    log = loggers.recording(loggers.of_wandb)(lambda *_: None)
    log(None, {"loss": -1})
    with contextlib.suppress(OSError), open("ballast", "ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    for step in range(300):
        log(None, {"loss": step})
    os.remove("ballast")
    saving.store("./returned", b"")
    print([json.loads(line)[1]["loss"] for line in open("library-metrics.jsonl")])
"""


def test_a_line_that_the_disk_cut_short_spoils_none_of_a_logging_library(tmp_path):
    assert json.loads(on_small_disk(tmp_path, "-c", LOGGERS)) == list(range(-1, 300))


def test_under_a_file_size_limit_a_function_is_done_and_its_losses_are_named(lab):
    def returns_too_much():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        for step in range(400):
            ts.log(loss=step)
        return bytes(10_000)

    report = (run := lab.run(ts.Job(returns_too_much, "job"))).wait()
    assert rows(report).state.job == "done"
    assert "job has lost metrics, which could not be written: File too large." in report.notes
    with pytest.raises(ts.JobFailed, match="returned a value that cannot be stored: File too large"):
        run.result()
