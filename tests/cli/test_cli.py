"""The command line, over the same store as the API."""

import json
import subprocess
import sys

import pytest
from helpers import STEPPER, profiled, rows, until

from tensorshare.cli import main


@pytest.fixture
def cli(lab, capsys):
    """Returns the exit code, and the output as JSON if that was asked for."""

    def call(command, *words):
        where = [] if command == "simulate" else ["--lab", str(lab.path), "--devices", "cpu:0"]
        code, printed = main([command, *where, *map(str, words)]), capsys.readouterr()
        return code, json.loads(printed.out) if "--json" in words[:1] else printed.out + printed.err

    return call


def test_run_waits_and_its_exit_code_tells_the_outcome(cli, lab):
    code, report = cli(
        "run", "--json", "--max-slowdown", "inf", "--name", "a", "--", "echo", "--json", "$HOME"
    )
    assert (code, report["jobs"][0]["state"], report["jobs"][0]["max_slowdown"]) == (0, "done", None)
    assert cli("logs", "a") == (0, "--json $HOME\n")
    code, text = cli("run", "--name", "b", "printf '\\033[2Jno' && exit 5")
    assert code == 1
    assert "b exited with code 5. Last output:\n?[2Jno" in text
    assert cli("retry", "--json", "b") == (0, {"run": 2, "jobs": ["b"]})
    assert rows(lab.runs()[1].wait()).attempt.b == 2


def test_a_broken_limit_has_an_exit_code_of_its_own(cli, lab, tmp_path):
    """Any suspension breaks a limit of 1, whatever the machine's load."""
    workload, enough = profiled(lab, "a").workload, tmp_path / "enough"
    job = [sys.executable, STEPPER, "--steps", 5, "--checkpoint", 600, "--until", enough]
    assert cli("submit", "--name", "a", "--max-slowdown", 1, "--workload", workload, *job)[0] == 0

    def steps_done():
        return cli("status", "--json")[1]["runs"][0]["jobs"][0]["steps_done"]

    until(steps_done)
    assert cli("suspend", "a") == (0, "Run 1: a is suspended.\n")
    saved = steps_done()
    assert cli("resume", "a") == (0, "Run 1: a is back in the queue.\n")
    until(lambda: steps_done() > saved + 5)
    enough.touch()
    code, text = cli("report", "--wait")
    assert code == 3
    assert "over its limit" in text


def test_a_queue_is_filled_watched_cancelled_and_reported(cli, tmp_path):
    (tmp_path / "jobs.txt").write_text("echo one; sleep 0.3; echo two # name=a\nsleep 60 # name=b\n")
    assert cli("submit", "--json", "--file", tmp_path / "jobs.txt") == (0, {"run": 1, "jobs": ["a", "b"]})
    assert cli("submit", "--to", 1, "--name", "c", "--after", "b", "--priority", 3, "true")[0] == 0
    assert cli("logs", "--follow", "a") == (0, "one\ntwo\n")
    code, status = cli("status", "--json")
    assert (code, [job["state"] for job in status["runs"][0]["jobs"]][::2]) == (0, ["done", "queued"])
    assert cli("report")[0] == 4
    assert cli("cancel", "--json", "c", "a") == (0, {"cancelled": [{"run": 1, "name": "c"}]})
    assert cli("cancel", "--all") == (0, "1 cancelled.\n")
    code, text = cli("report", "--wait", "--csv", tmp_path / "r.csv", "--html", tmp_path / "r.html")
    assert (code, "1 done, 2 cancelled" in text) == (1, True)
    assert "cancelled" in (tmp_path / "r.csv").read_text(encoding="utf-8")
    assert "<svg" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["submit"], "Give a command"),
        (["submit", "no-such-program"], "no such command"),
        (["submit", "--grid", "lr", "true"], "with its values"),
        (["submit", "--to", "9", "true"], "has no run 9"),
        (["submit", "--file", "missing.txt"], "Cannot read"),
        (["logs", "nobody"], "job named 'nobody'"),
        (["cancel"], "or --all"),
        (["simulate", "--policy", "best"], "Unknown policy"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(cli, words, cause):
    code, answer = cli(words[0], "--json", *words[1:])
    assert code == 2
    assert cause in answer["error"]


def test_simulate_compares_on_a_trace(cli, tmp_path):
    (tmp_path / "trace.csv").write_text("arrival_s,duration_s\n0,100\n0,200\n")
    code, answer = cli("simulate", "--json", tmp_path / "trace.csv", "--gpus", 1, 2, "--policy", "dedicated")
    assert (code, [(row["devices"], row["jobs"]) for row in answer["simulations"]]) == (0, [(1, 2), (2, 2)])
    assert answer["heading"].startswith("Simulated")


def test_doctor_tries_the_hook_and_says_how_to_mend_things(lab, fake_gpus, capsys):
    fake_gpus(None)
    lab.path.chmod(0o755)
    assert main(["doctor", "--json", "--lab", str(lab.path)]) == 0
    found = {finding["check"]: finding for finding in json.loads(capsys.readouterr().out)["findings"]}
    assert "Driver Not Loaded" in found["GPU"]["detail"]
    assert found["folder"]["fix"] == f"chmod 700 {lab.path}"
    assert (found["store"]["state"], found["steps"]["state"]) == ("ok", "ok")
    assert main(["doctor", "--lab", str(lab.path), "--devices", "cuda:0"]) == 1


def test_status_loads_no_heavy_library(lab):
    code = "import sys, tensorshare.cli as c; c.main(); print({'pandas', 'scipy'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code, "status", "--lab", lab.path], text=True)
    assert output.startswith("Nothing has run")
    assert output.endswith("set()\n")


def test_a_week_of_use(cli, lab, tmp_path):
    assert cli("drain", "cpu:0")[1].startswith("cpu:0 is drained, and free.")
    line, ended = f"test -e {tmp_path}/mended # {{x}}", tmp_path / "ended"
    assert (
        cli("submit", "--fail-fast", "--on-finish", f"touch {ended}", "--grid", "x=1,2", "--alone", line)[0]
        == 0
    )
    assert "Drained: cpu:0." in cli("status")[1]
    assert cli("update", "--json", "--priority", 1, "x=2") == (0, {"run": 1, "jobs": ["x=2"]})
    assert cli("update", "--all", "--max-slowdown", 2) == (0, "Run 1: 2 updated.\n")
    assert cli("undrain", "--json") == (0, {"undrained": ["cpu:0"]})
    jobs = cli("report", "--json", "--wait")[1]["jobs"]
    assert [(job["state"], job["max_slowdown"]) for job in jobs] == [("cancelled", 2), ("failed", 2)]
    until(lambda: lab._store.finishers.progress(1) == (True, "") and ended.exists())
    (tmp_path / "mended").touch()
    assert cli("retry") == (0, "Run 1: 2 queued.\n")
    assert cli("report", "--wait")[0] == 0
    assert cli("retry") == (0, "Run 1: no job has failed.\n")
    [row] = cli("history", "--json")[1]["runs"]
    assert (row["run"], row["outcome"], len(row["commands"]), row["date"][:2]) == (1, "done", 2, "20")
    assert cli("clean")[1].startswith("Nothing to delete")
    assert cli("clean", "--older-than-days", 0)[1].startswith("Would delete 1 run")
    assert cli("clean", "--json", "--older-than-days", 0, "--delete")[1]["runs"][0]["job_folders"] == 4
    assert not lab.runs()
