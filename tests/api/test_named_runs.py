"""A named run skips what is done, knows when its code has changed, and can repeat any job."""

import io
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from helpers import records_with, rows

import tensorshare as ts
from tensorshare.cli import main

TRAIN = """
import json, sys, model
scale = json.load(open("config.json"))["scale"]
print("score:", model.VALUE * scale + float(sys.argv[sys.argv.index("--seed") + 1]))
json.dump(json.load(open("seen.json")) + [1], open("seen.json", "w"))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    files = {"train.py": TRAIN, "model.py": "VALUE = 10\n", "other.py": "", "config.json": '{"scale": 1}'}
    for name, text in {**files, "seen.json": "[]"}.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    return folder


def grow(lab, capsys, jobs, **options):
    """Add jobs to the run "base", and return what was said and, once they have ended, the run."""
    run = lab.run(jobs, name="base", **options)
    run.wait()
    return capsys.readouterr().out.splitlines(), run


def test_only_what_is_new_or_has_loaded_changed_code_runs(lab, project, capsys):
    first = ts.sweep("python train.py", {"lr": [1], "seed": [0, 1]}, max_slowdown=2, retries=1)
    _, run = grow(lab, capsys, first, policy="dedicated")
    outs = run.results().out.tolist()
    (project / "other.py").write_text("edited = True")
    (project / "model.py").write_text("VALUE = 10  # A comment changes nothing.\n")
    jobs = ts.sweep("python train.py", {"seed": [0, 1, 2], "lr": [1]})
    said, run = grow(ts.Lab(lab.path, ["cpu:0"]), capsys, jobs)
    assert said == [
        "Run base: 1 queued, 2 skipped as done.",
        "The jobs keep the run's max_slowdown=2.0, retries=1.",
    ]
    assert (run.id, run.name, said[0] in repr(run), "dedicated" in repr(run)) == (1, "base", True, True)
    assert (run.results().out.tolist()[:2], run.results().score.tolist()) == (outs, [10, 11, 12])
    for name, text, score in [("model.py", "VALUE = 20", 22), ("config.json", '{"scale": 2}', 42)]:
        (project / name).write_text(text)
        said, run = grow(lab, capsys, ts.sweep("python train.py", {"lr": [1], "seed": [2]}, max_slowdown=1.3))
        assert said[1] == f"1 runs again: {name} has changed."
        assert "2 done with older code" in said[2]
        assert (run.results().score.tolist(), rows(run).max_slowdown.tolist()) == (
            [10, 11, score],
            [2, 2, 1.3],
        )
    assert "earlier out" in repr(run.show("seed=2*"))
    assert lab.history().to_frame().name.tolist() == ["base"]


def test_add_gives_a_job_the_settings_of_a_named_run_but_not_of_another(lab):
    for name, limit in (("base", 2), (None, 1.3)):
        run = lab.run(ts.Job("true", "first", max_slowdown=2), name=name)
        run.add([ts.Job("true 1", "plain"), ts.Job("true 2", "own", max_slowdown=1.1)])
        assert rows(run).max_slowdown.tolist() == [2, limit, 1.1]


def test_what_failed_or_follows_something_new_runs_again_and_other_commands_get_other_names(
    lab, project, capsys
):
    def batch(seeds):
        swept = ts.sweep("test -e ok || test {seed} = 0", {"seed": seeds}, name="grid")
        return [*swept, ts.Job("echo x >> count.lock", "count", after="grid")]

    grow(lab, capsys, batch([0]), policy="dedicated")
    said, _ = grow(lab, capsys, batch([0, 1]))
    assert said[1] == "1 runs again: it comes after grid seed=1, which is newer."
    (project / "ok").touch()
    assert grow(lab, capsys, batch([0, 1]))[0][1] == "2 run again: the last attempt failed."
    assert grow(lab, capsys, batch([0, 1]))[0] == ["Run base: 0 queued, 3 skipped as done."]
    assert (project / "count.lock").read_text() == "x\nx\n"
    others = [ts.Job("true", "count"), ts.Job("echo x >> count.lock", "repeat-2")]
    assert "now like 'count (2)'" in grow(lab, capsys, others)[0][1]
    assert grow(lab, capsys, others)[0] == ["Run base: 0 queued, 2 skipped as done."]
    for options, words in [({"policy": "blind"}, "has policy='dedicated'"), ({"name": "7"}, "no number")]:
        with pytest.raises(ts.InputError, match=words):
            lab.run(others, **{"name": "base"} | options)


def test_a_lists_later_lines_run_again_after_a_new_one_and_open_jobs_are_not_doubled(lab, project, capsys):
    def lines(*first):
        return ts.read_jobs(io.StringIO("\n".join([*first, "wait", "echo x >> count.lock"])))

    grow(lab, capsys, lines("echo a"), policy="dedicated")
    assert grow(lab, capsys, lines("echo a", "echo b"))[0][0] == "Run base: 2 queued, 1 skipped as done."
    for _ in range(2):
        lab.run(ts.Job("sleep 100"), name="base")
    assert capsys.readouterr().out.endswith("Run base: 0 queued, 1 skipped as under way.\n")


def test_a_script_that_sweeps_a_function_can_grow_its_grid_and_repeat_a_job(lab, project):
    def submit(seeds, offset):
        (project / "sweep.py").write_text(f"""import tensorshare as ts
def train(seed, folder):
    open(folder + "/made", "w").close()
    return seed + {offset} + ("a" in {{"a", "b", "c"}})
jobs = ts.sweep(train, dict(seed={seeds}, folder=["{{out}}"]))
ts.Lab({str(lab.path)!r}, ["cpu:0"]).run(jobs, "dedicated", name="f").wait()""")
        return subprocess.check_output([sys.executable, "sweep.py"], text=True)

    submit([0], 10)
    assert submit([0, 1], 10) == "Run f: 1 queued, 1 skipped as done.\n"
    assert "1 runs again: the function, or something that it refers to, has changed" in submit([1], 20)
    again = lab.runs()["f"].rerun("seed=0")
    assert again.result() == 11
    assert Path(again.results().out[0], "made").exists()


def test_a_function_with_a_secret_is_not_kept(lab):
    settings = {"api_key": "Zq7xW2" + "-p9Lk4vB"}
    run = lab.run([ts.Job(lambda: len(settings), "secret"), ts.Job(partial(os.listdir, "{out}"), "plain")])
    assert (run.result("secret"), run.result("plain")) == (1, [])
    with pytest.raises(ts.InputError, match="was not kept"):
        run.rerun("secret")
    run.wait()
    assert records_with(lab, b"Zq7xW2-") == []


def test_a_job_is_shown_and_run_again_as_it_was_after_everything_has_changed(
    lab, project, capsys, monkeypatch
):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    (project / "model.py").write_text("VALUE = 30\n# --api-key Zq7xW2-p9Lk4vB\n")
    jobs = ts.sweep(
        "python train.py --to {out} --seed {seed}", {"seed": [1]}, env={"SEED": "{seed}", "MODE": "fast"}
    )
    lab.run([*jobs, ts.Job("echo {out}", "echo")], name="base").wait()
    (project / "train.py").unlink()
    (project / "model.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.chdir("/")

    def cli(*words):
        code = main([words[0], "--lab", str(lab.path), "--devices", "cpu:0", "--json", *words[1:]])
        return code, json.loads(capsys.readouterr().out)

    _, shown = cli("show", "seed=1")
    assert shown["command"] == f"python train.py --to {shown['out']} --seed 1"
    assert (shown["commit"], shown["cwd"], shown["device"][:6]) == (commit, str(project), "cpu:0,")
    assert ("+VALUE = 30" in shown["diff"], "Zq7" in shown["diff"]) == (True, False)
    assert (Path(shown["python"]).parent, "pytest" in shown["packages"]) == (
        Path(sys.executable).parent,
        True,
    )
    assert lab.runs()[0].logs("echo") == lab.runs()[0].show("echo").out
    code, answer = cli("rerun", "--run", "base", "seed=1")
    assert (code, "had an env (SEED, MODE)" in answer["error"]) == (2, True)
    monkeypatch.setenv("MODE", "fast")
    assert cli("rerun", "--run", "base", "seed=1")[0] == 0
    again = lab.runs()[-1]
    assert (again.id, again.results().score[0], again.show("seed=1").commit) == (2, 31, commit)


def test_several_processes_make_one_run_of_a_name(lab, project):
    words = ["submit", "--lab", lab.path, "--devices", "cpu:0", "--to", "base", "--grid"]
    adding = [
        subprocess.Popen([sys.executable, "-m", "tensorshare", *words, f"seed=0..{n}", "true"])
        for n in (1, 2, 3)
    ]
    assert [process.wait() for process in adding] == [0, 0, 0]
    [run] = lab.runs()
    assert sorted(run.results().seed) == [0, 1, 2, 3]
