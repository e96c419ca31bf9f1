"""`tensorshare doctor --full` as a whole. test_doctor_checks.py tries each check on given figures."""

import ast
import json
import os
import platform
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from helpers import TESTS, python, rows, until

from tensorshare.cli import main

TRIED = ["loaders", "MPS", "placement", "step count", "step time", "busy share", "memory", "sharing"]
TRIED += ["pause", "throttling", "cancel", "out of memory"]
TIMED = {"step time", "busy share", "pause", "throttling"}  # A loaded machine may upset these.
SHORT = "trials.BATCHES, trials.PAUSE_S, trials.GUARDED_STEPS = 40, 1.0, 40"
DRIVER = """import sys
from tensorshare.cli import doctor, main
from tensorshare.cli.checkup import command, deadline, trials
command.DEADLINE_S, deadline._GRACE_S = 800, 0.3
{}
sys.exit(main())"""
NO_FIRST_TRIAL = "doctor._trial = lambda on_gpu: doctor.Finding('steps', 'ok', '')"


class Doctor:
    """Runs the command after the statements in `setup`, with folders of its own."""

    def __init__(self, folder, scratch, monkeypatch):
        self.folder, self.scratch, self.report = folder, scratch, folder / "report.txt"
        (folder / "bin").mkdir()
        paths = [folder / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        monkeypatch.setenv("PATH", os.pathsep.join(map(str, paths)))
        monkeypatch.setenv("TMPDIR", str(scratch))

    def give_jobs_a_python_that(self, lines):
        (self.folder / "bin" / "python").write_text(f"#!/bin/sh\n{lines}\n")
        (self.folder / "bin" / "python").chmod(0o755)

    def start(self, *flags, setup=()):
        words = ["doctor", "--full", "--lab", self.folder / "own", "--report", self.report, *flags]
        command = [sys.executable, "-c", DRIVER.format("\n".join(setup)), *words]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)

    def run(self, *flags, setup=()):
        """Return the exit code, and the last finding of each check."""
        process = self.start("--json", *flags, setup=setup)
        answer = json.loads(process.communicate()[0])
        assert (answer["report"], self.leftovers()) == (str(self.report), [])
        return process.returncode, {finding["check"]: finding for finding in answer["findings"]}

    def leftovers(self):
        found = psutil.process_iter(["environ"])
        marked = [p for p in found if str(self.scratch) in (p.info["environ"] or {}).get("TMPDIR", "")]
        return [p for p in marked if p.pid != os.getpid()] + list(self.scratch.iterdir())


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory() as scratch:  # Its path must be short enough for a socket's.
        yield Doctor(tmp_path, Path(scratch), monkeypatch)


@pytest.mark.timeout(900)
def test_every_trial_runs_under_mps_on_the_stand_ins_free_card(doctor, fake_cuda, monkeypatch, tmp_path):
    taken = {"uuid": "GPU-a", "used_mib": 15000, "bus": 1}
    fake_cuda([taken, {"uuid": "GPU-b", "name": "Pretend H100", "bus": 2, "sm_pct": 30}])
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{TESTS / 'fakes'}")
    monkeypatch.setenv("FAKE_MPS_LOG", str(tmp_path / "mps.log"))
    _, found = doctor.run("--mps", setup=[NO_FIRST_TRIAL, SHORT])
    report = doctor.report.read_text()
    assert list(found)[-len(TRIED) :] == TRIED, report
    assert {found[check]["state"] for check in set(TRIED) - TIMED} == {"ok"}, report
    assert all("by the job's own" in found[check]["detail"] for check in ("step time", "busy share")), report
    assert "the job had GPU-b" in found["placement"]["detail"]
    assert "under a cap of 256 MiB" in found["out of memory"]["detail"]
    assert all(
        fact in report for fact in ["cuda:1, Pretend H100", "16,000 MiB", "driver: 550.1", ", torch 2."]
    )
    assert all(found[check]["detail"] in report for check in TRIED)


@pytest.mark.timeout(900)
def test_a_real_miscount_on_a_core_is_a_fault_with_its_evidence_and_needs_no_pandas(doctor, open_lab):
    twice = """import runpy, sys, tensorshare as ts
from torch.optim.optimizer import register_optimizer_step_post_hook as after_step
after_step(lambda *_: ts.step() or ts.step())
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")"""
    doctor.give_jobs_a_python_that(f"exec {sys.executable} -c '{twice}' \"$@\"")
    missing = "sys.modules.update(dict.fromkeys(['xgboost', 'altair', 'ipywidgets', 'pandas']))"
    ends = "command.TRIALS = {'alone': trials.Trials.alone, 'greedy': trials.Trials.greedy}"
    code, found = doctor.run("--devices", "cpu:0", setup=[NO_FIRST_TRIAL, SHORT, missing, ends])
    report = doctor.report.read_text()
    assert (code, found["step count"]["detail"]) == (1, "160 reported, 80 by the job's own count")
    assert all(text in report for text in ["alone started", "epoch 2:", "says nothing of a GPU"])
    states = [found[check]["state"] for check in ("pandas", "placement", "memory", "out of memory")]
    assert states == ["warning", "ok", "ok", "ok"], report
    own = open_lab(folder="own")
    assert (own.runs(), list(own.measurements().solo)) == ([], [])


def test_a_crash_is_reported_without_what_identifies_the_user(doctor, monkeypatch):
    monkeypatch.setenv("HOME", str(doctor.folder / "people" / "x"))
    monkeypatch.setenv("LOGNAME", "al")
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    doctor.give_jobs_a_python_that('echo "validation in $HOME/env by al@$(uname -n)"; exit 3')
    quoting = "doctor._trial = lambda _: doctor.Finding('steps', 'ok', 'key 0123456789abcdef.')"
    code, found = doctor.run("--devices", "cpu:0", setup=[quoting])
    assert (code, found["loaders"]["state"], "were not run" in found["trials"]["detail"]) == (
        1,
        "fault",
        True,
    )
    report = doctor.report.read_text()
    assert "### The end of the log of alone (failed)\nvalidation in ~/env by <user>@<host>" in report
    assert "key <secret>." in report
    assert f"@{platform.node()}" not in report


HANGS = 'trap "" TERM; echo stuck; setsid sleep 600 & touch "$(dirname "$0")/started"; sleep 600'


def test_a_job_that_hangs_is_ended_at_the_deadline(doctor):
    doctor.give_jobs_a_python_that(HANGS)
    # The deadline passes once the job has started, however long that takes.
    jump = f"""import os
started = {str(doctor.folder / "bin" / "started")!r}
from multiprocessing.connection import Connection
poll = Connection.poll
def until_started(inbox, _):
    while not (ready := poll(inbox, 0.05)) and not os.path.exists(started): pass
    return ready
Connection.poll = until_started"""
    code, found = doctor.run("--devices", "cpu:0", setup=[NO_FIRST_TRIAL, jump])
    assert (code, found["deadline"]["state"]) == (1, "fault")
    assert "during Trial 1 of 4: two epochs with loader workers" in found["deadline"]["detail"]
    assert "## Trial 1" in doctor.report.read_text()


def test_a_driver_that_hangs_is_left_at_the_deadline(doctor):
    stuck = "import ctypes; doctor.lab_of = lambda args: ctypes.PyDLL(None).sleep(600)"
    code, found = doctor.run(setup=[stuck, "command.DEADLINE_S = 1"])
    assert (code, found["deadline"]["detail"]) == (1, "stopped after 1 s, during the quick checks")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_a_report_and_nothing_else(doctor, number):
    doctor.give_jobs_a_python_that(HANGS)
    handled = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = doctor.start("--devices", "cpu:0", setup=[NO_FIRST_TRIAL, handled, "deadline._GRACE_S = 3"])
    until((doctor.folder / "bin" / "started").exists, 60)
    os.killpg(process.pid, number)
    until(lambda: "interrupted during" in process.stdout.readline())
    os.killpg(process.pid, number)  # A second one must not cut the clearing up short.
    assert f"The report is in {doctor.report}" in process.communicate()[0]
    assert (process.returncode, doctor.leftovers()) == (130, [])
    assert "(running)\nstuck" in doctor.report.read_text()


def test_a_device_that_another_lab_holds_is_named_and_left_alone(doctor, lab, monkeypatch):
    with monkeypatch.context() as outside:
        outside.delenv("TMPDIR")
        run = lab.run(python("import time; time.sleep(600)"))
        until(lambda: rows(run).state.job == "running")
    code, found = doctor.run("--devices", "cpu:0", setup=[NO_FIRST_TRIAL, "trials.HELD_S = 0.5"])
    assert (code, "another lab of yours is using it" in found["trials"]["detail"]) == (1, True)
    assert rows(run).state.job == "running"


def test_a_python_without_torch_runs_no_trial(doctor):
    doctor.give_jobs_a_python_that(f'exec {sys.executable} -S "$@"')
    code, found = doctor.run("--devices", "cpu:0")
    assert "No module named 'torch'" in found["steps"]["detail"]
    assert (code, found["trials"]["detail"]) == (1, "no job was run")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--full", "--report", "mine.txt"], "File exists"),
        (["--full", "--report", "."], "it is a folder"),
        (["--full", "--report", "missing/report.txt"], "No such file"),
        (["--full", "--report", "~nobody-at-all/report.txt"], "No such file"),
        (["--full", "--cluster", "auto"], "Run it on each machine"),
        (["--report", "report.txt"], "goes with --full"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.txt").write_text("mine")
    assert main(["doctor", "--json", "--lab", "lab", *flags]) == 2
    assert cause in json.loads(capsys.readouterr().out)["error"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.txt": "mine"}


def test_the_trial_script_needs_only_torch_and_an_old_python():
    source = (TESTS.parent / "tensorshare" / "cli" / "checkup" / "trial_script.py").read_text()
    nodes = list(ast.walk(ast.parse(source, feature_version=(3, 8))))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}


def test_the_campaign_goes_on_only_once_the_doctor_has_passed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    monkeypatch.setitem(sys.modules, "torch", Mock())  # It says that there is a GPU.
    campaign, codes, ran = runpy.run_module("campaign"), [1, 0, 5, 5], []

    def run(command, **_):
        ran.append(" ".join(command[2:5]))
        if "--report" in command:
            Path(command[-1]).write_text("found")
        return subprocess.CompletedProcess(command, codes.pop(0))

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(sys, "argv", ["campaign.py", str(tmp_path)])
    assert [campaign["main"]() for _ in range(3)] == [1, 5, 5]
    assert ran == ["tensorshare doctor --full"] * 2 + ["pytest -m gpu"] * 2
